"""The state of a request's rules, and what they do to its next token.

It lives in the core and advances only in commit. Workers keep none of it, so preemption cannot lose it.
"""

import copy
import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from tune.engine.errors import RequestError
from tune.engine.protocol import Constraint, LogitsEdits, LogitsRules, NewRequest


def _mask_of(token_ids: Iterable[int], vocab_size: int, *, allowed: bool) -> bytes:
    """Returns the mask that allows just these tokens, or all but these."""
    bits = np.full(-(-vocab_size // 32) * 32, not allowed)
    bits[list(token_ids)] = allowed
    return np.packbits(bits, bitorder="little").tobytes()


class _FixedMask:
    """Holds for the first `num_tokens` tokens."""

    done = False
    cost_s = 0.0

    def __init__(self, mask: bytes, num_tokens: int) -> None:
        self._mask, self._left = mask, num_tokens

    def mask(self) -> bytes | None:
        return self._mask if self._left > 0 else None

    def advance(self, token_id: int) -> None:
        self._left -= 1

    def fork(self) -> Self:
        return copy.copy(self)


class _BannedSequences:
    """Forbids a sequence's last token after the others."""

    done = False
    cost_s = 0.0

    def __init__(self, sequences: list[list[int]], vocab_size: int) -> None:
        self._endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in sequences:
            self._endings[tuple(start)].append(last)
        self._lengths = {len(start) for start in self._endings}
        self._longest = max(self._lengths)
        self._latest: tuple[int, ...] = ()  # of the output
        self._vocab_size = vocab_size

    def mask(self) -> bytes | None:
        starts = (self._latest[-length:] if length else () for length in self._lengths)
        banned = [token for start in starts for token in self._endings.get(start, ())]
        return _mask_of(banned, self._vocab_size, allowed=False) if banned else None

    def advance(self, token_id: int) -> None:
        self._latest = (*self._latest, token_id)[-self._longest - 1 :]

    def fork(self) -> Self:
        return copy.copy(self)


class _Edits:
    """A bias, a divisor and a penalty for each token that has any. A new token changes one entry."""

    def __init__(self, rules: LogitsRules, prompt: list[int]) -> None:
        self._rules = rules
        self._penalises = rules.repetition_penalty != 1 or rules.frequency_penalty or rules.presence_penalty
        self._counts: Counter[int] = Counter()
        self._start_of: dict[int, int] = {}
        self.token_ids, self.values = array("i"), array("f")
        for token, bias in rules.logit_bias.items():
            self.values[self._entry(token)] = bias
        for token in set(prompt) if rules.repetition_penalty != 1 else ():
            self.values[self._entry(token) + 1] = rules.repetition_penalty

    def advance(self, token_id: int) -> None:
        if self._penalises:
            rules, start = self._rules, self._entry(token_id)
            self._counts[token_id] += 1
            self.values[start + 1] = rules.repetition_penalty
            self.values[start + 2] = rules.presence_penalty + rules.frequency_penalty * self._counts[token_id]

    def fork(self) -> Self:
        if not self._penalises:
            return self
        other = copy.copy(self)
        other._counts, other._start_of = self._counts.copy(), self._start_of.copy()
        other.token_ids, other.values = self.token_ids[:], self.values[:]
        return other

    def _entry(self, token_id: int) -> int:
        if token_id not in self._start_of:
            self._start_of[token_id] = len(self.values)
            self.token_ids.append(token_id)
            self.values.extend((0, 1, 0))
        return self._start_of[token_id]


class LogitsProcessor:
    def __init__(self, spec: NewRequest, rules: LogitsRules, vocab_size: int, grammar: Constraint | None) -> None:
        self.error: str | None = None
        self._vocab_size = vocab_size
        self._rules = rules
        self._prompt = spec.prompt_token_ids
        self._constraints = [] if grammar is None else [grammar]
        if rules.allowed_token_ids is not None:
            mask = _mask_of(rules.allowed_token_ids, vocab_size, allowed=True)
            self._constraints.append(_FixedMask(mask, spec.max_tokens))
        if rules.min_tokens:
            mask = _mask_of(spec.stop_token_ids, vocab_size, allowed=False)
            self._constraints.append(_FixedMask(mask, rules.min_tokens))
        if rules.banned_sequences:
            self._constraints.append(_BannedSequences(rules.banned_sequences, vocab_size))

    @functools.cached_property
    def _edits(self) -> _Edits:
        """Built on first use, so that a request that waits costs nothing."""
        return _Edits(self._rules, self._prompt)

    @property
    def done(self) -> bool:
        return any(constraint.done for constraint in self._constraints)

    @property
    def cost_s(self) -> float:
        return sum(constraint.cost_s for constraint in self._constraints)

    def advance(self, token_id: int) -> None:
        self._edits.advance(token_id)
        for constraint in self._constraints:
            constraint.advance(token_id)

    def edits_for(self, drafts: Sequence[int] = ()) -> list[LogitsEdits]:
        """Returns the edits for the next token, and for the token after each draft that could be accepted."""
        edits, ahead = [self._next_edits()], self
        for draft in drafts:
            if (mask := edits[-1].mask) is not None and not mask[draft // 8] >> draft % 8 & 1:
                break
            if ahead is self:
                ahead = copy.copy(self)
                ahead._edits, ahead._constraints = self._edits.fork(), [each.fork() for each in self._constraints]
            ahead.advance(draft)
            if ahead.done:
                break
            edits.append(ahead._next_edits())
        self.error = ahead.error  # is reported only if the request ends on it
        return edits

    def _next_edits(self) -> LogitsEdits:
        """A constraint that fails allows nothing, which ends the request when its draw comes back."""
        try:
            self.error = None
            masks = [mask for constraint in self._constraints if (mask := constraint.mask()) is not None]
        except RequestError as error:
            self.error, masks = str(error), [_mask_of((), self._vocab_size, allowed=True)]
        if len(masks) > 1:
            masks = [np.bitwise_and.reduce([np.frombuffer(mask, np.uint32) for mask in masks]).tobytes()]
        return LogitsEdits(masks[0] if masks else None, self._edits.token_ids.tobytes(), self._edits.values.tobytes())
