"""The constraint on a chat's reply that watches its text: for the start of a tool call, and for the end of reasoning.

Until a call begins, it computes no mask. So offering tools costs nothing, and changes no token of a plain answer.
"""

import codecs
import copy
import math
from typing import Literal, Self

from tune.engine.grammar.matcher import GrammarConstraint
from tune.engine.grammar.vocabulary import LoadedVocabulary
from tune.engine.protocol import Grammar

_Phase = Literal["opening", "reasoning", "answer", "settled"]


class ReplyConstraint:
    """Follows a reply through its reasoning and its answer. It implements the core's Constraint.

    `matcher` is at the start of the grammar. With triggers it waits for one; without, it applies from the first token.
    """

    def __init__(self, grammar: Grammar, matcher: GrammarConstraint | None, vocabulary: LoadedVocabulary) -> None:
        reasoning = grammar.reasoning
        self._vocabulary = vocabulary
        self._waiting = matcher if grammar.triggers else None
        self._active = None if grammar.triggers else matcher
        self._open = reasoning.open.strip().encode() if reasoning else b""
        self._close = reasoning.close.encode() if reasoning else b""
        self._triggers = [trigger.text.encode() for trigger in grammar.triggers if not trigger.is_at_start]
        self._start_triggers = [trigger.text.encode() for trigger in grammar.triggers if trigger.is_at_start]
        self._longest = max(map(len, [self._close, *self._triggers]))
        self._tokens_left = math.inf if not reasoning or reasoning.max_tokens is None else reasoning.max_tokens
        self._phase: _Phase = "answer" if not reasoning else "reasoning" if reasoning.is_open else "opening"
        self._text = b""  # as much of the end of this phase's text as a mark or a trigger may begin in
        self._is_at_start = True  # nothing of the answer has been dropped from that

    @property
    def cost_s(self) -> float:
        return self._active.cost_s if self._active else 0.0

    @property
    def done(self) -> bool:
        return self._active is not None and self._active.done

    def mask(self) -> bytes | None:
        if self._phase == "reasoning" and self._tokens_left <= 0 and not _ends_inside_character(self._text):
            return self._mask_of(self._next_closing_token())
        return self._active.mask() if self._active else None

    def advance(self, token_id: int) -> None:
        if self._active:
            self._active.advance(token_id)
        if self._phase == "settled":
            return
        self._text += self._vocabulary.token_bytes[token_id]
        if self._phase == "reasoning":
            self._tokens_left -= 1
        if self._phase == "opening":
            self._read_opening()
        if self._phase == "reasoning":
            self._read_reasoning()
        if self._phase == "answer":
            self._read_answer()

    def fork(self) -> Self:
        other = copy.copy(self)
        other._active = self._active and self._active.fork()
        return other

    def _read_opening(self) -> None:
        self._text = self._text.lstrip()
        if self._text.startswith(self._open):
            self._text = self._text.removeprefix(self._open)
            self._phase = "reasoning"
        elif not self._open.startswith(self._text):
            self._phase = "answer"

    def _read_reasoning(self) -> None:
        _, close, answer = self._text.partition(self._close.strip())
        if close:
            self._text = answer
            self._phase = "answer"
        else:
            self._text = self._text[-self._longest :]

    def _read_answer(self) -> None:
        if self._waiting is None:
            self._phase = "settled"
            return
        if self._is_at_start:
            self._text = self._text.lstrip()
        starts = [at for trigger in self._triggers if (at := self._text.find(trigger)) >= 0]
        if self._is_at_start and any(map(self._text.startswith, self._start_triggers)):
            starts.append(0)
        if starts:
            self._start_grammar(self._waiting.fork(), self._text[min(starts) :])
        elif not (self._is_at_start and any(each.startswith(self._text) for each in self._start_triggers)):
            self._is_at_start = False
            self._text = self._text[-self._longest :] if self._longest else b""

    def _start_grammar(self, matcher: GrammarConstraint, call_so_far: bytes) -> None:
        """The token that ends a trigger may run on into something that is no call. Then the output stays free."""
        if matcher.try_advance(self._vocabulary.tokenize(call_so_far)):
            self._active = matcher
            self._phase = "settled"
        self._text = b""
        self._is_at_start = False

    def _next_closing_token(self) -> int:
        """Returns the next token of the mark that ends the reasoning, of which the text may have the beginning."""
        token_ids = self._vocabulary.tokenize(self._close)
        spellings = [self._vocabulary.token_bytes[token_id] for token_id in token_ids]
        counts = reversed(range(len(token_ids)))
        return next(token_ids[count] for count in counts if self._text.endswith(b"".join(spellings[:count])))

    def _mask_of(self, token_id: int) -> bytes:
        mask = bytearray(math.ceil(len(self._vocabulary.token_bytes) / 32) * 4)
        mask[token_id // 8] = 1 << token_id % 8
        return bytes(mask)


def _ends_inside_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(text[-4:])
    return bool(decoder.getstate()[0])
