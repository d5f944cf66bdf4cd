"""Splits a chat reply into reasoning, content and tool calls as it arrives, by the model's tool format.

Text that only looks like a call, or that names an unknown function, stays content. The result does not depend on how
the text is cut into pieces.
"""

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tune.engine.frontend.chat.formats.reply import ReplyFormat
from tune.engine.frontend.chat.formats.syntax import CallSyntax, JsonArguments, ToolFormat, is_tag, pieces_of
from tune.engine.frontend.chat.parsing.arguments import ArgumentsParser
from tune.engine.frontend.chat.parsing.literals import peek_value, typed_value
from tune.engine.frontend.chat.parsing.reader import Pattern, Reader, Reading, any_of, pattern_of

_NAME_KEY = '{"name"'

PieceKind = Literal["reasoning", "content", "call", "arguments"]


class ReplyPiece(NamedTuple):
    """The next part of a reply. A `call` has its function's name, and the `arguments` after it join to its JSON."""

    kind: PieceKind
    text: str


@dataclass(frozen=True)
class _Head:
    """A text with which a call begins."""

    pattern: Pattern
    syntax: CallSyntax


class _Patterns:
    """A tool format's marks, as patterns."""

    def __init__(self, tools: ToolFormat) -> None:
        calls = tools.all_calls
        marked = [syntax for syntax in calls if not syntax.is_bare]
        inner_boundaries = [mark for mark in tools.boundaries if any(map(is_tag, pieces_of(mark)))]
        self.reasoning_open = pattern_of(tools.reasoning.open, is_spaced=True)
        self.reasoning_close = pattern_of(tools.reasoning.close, is_spaced=True)
        self.content_open = pattern_of(tools.content.open, is_spaced=True)
        self.first_heads = _heads((syntax.opening + syntax.head, syntax) for syntax in calls)
        self.marked_heads = _heads(((syntax.opening + syntax.head, syntax) for syntax in marked), is_spaced=False)
        self.next_heads = _heads((syntax.separator + syntax.head, syntax) for syntax in calls)
        # Where a call is one JSON object between marks, those marks.
        wrapped = [syntax for syntax in marked if not syntax.opening and _NAME_KEY in syntax.head]
        self.object_starts = [pattern_of(syntax.head.partition(_NAME_KEY)[0], before=r"\{") for syntax in wrapped]
        self.object_ends = _longest_first(syntax.tail.removeprefix("}") for syntax in wrapped)
        self.tails = _longest_first(syntax.tail for syntax in calls)
        self.closings = _longest_first(syntax.closing for syntax in calls)
        self.boundaries = _longest_first(inner_boundaries, is_spaced=False)
        self.boundary_start = any_of(mark.lstrip()[0] for mark in inner_boundaries)
        firsts = (text.lstrip()[0] for text in (*inner_boundaries, *(syntax.lead for syntax in marked)))
        self.any_start = any_of(firsts)


def _heads(texts: Iterable[tuple[str, CallSyntax]], is_spaced: bool = True) -> list[_Head]:
    heads: dict[Pattern, _Head] = {}
    for text, syntax in texts:
        before = r"\{" if syntax.arguments == JsonArguments() else ""
        pattern = pattern_of(text, is_spaced=is_spaced, before=before)
        heads.setdefault(pattern, _Head(pattern, syntax))
    return list(heads.values())


def _longest_first(texts: Iterable[str], is_spaced: bool = True) -> list[Pattern]:
    distinct = sorted({text for text in texts if text.strip()}, key=lambda text: (-len(text), text))
    return [pattern_of(text, is_spaced=is_spaced) for text in distinct]


_patterns_of = functools.cache(_Patterns)


class ReplyParser:
    """A streaming parser for one reply. Its methods are generators over a Reader."""

    def __init__(self, reply: ReplyFormat) -> None:
        self.num_calls = 0
        self.is_in_call = False  # the latest call's arguments are not whole
        self.reasoning_end = 0  # where in the text the latest reasoning ends, with its mark
        self._reply = reply
        self._patterns = _patterns_of(reply.format)
        self._reader = Reader()
        self._pieces: list[ReplyPiece] = []  # what the present call of `feed` will return
        self._spaces: list[str] = []  # at the end of the content so far. They wait, as they are dropped before a call.
        self._no_object_before = 0  # so far it has looked ahead for one. Looking again would take quadratic time.
        self._steps = self._read_reply()

    @property
    def made_whole_calls(self) -> bool:
        return self.num_calls > 0 and not self.is_in_call

    def feed(self, text: str, is_last: bool) -> list[ReplyPiece]:
        """Takes the reply's next text, and returns what is now certain. `is_last` says that the reply ends here."""
        if self._reader.add(text, is_last):
            next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return joined(pieces)

    def _read_reply(self) -> Reading[None]:
        reply = self._reply
        may_open = not reply.is_only_answer and not reply.is_continued
        if reply.in_reasoning or (may_open and (yield from self._reader.take(self._patterns.reasoning_open))):
            yield from self._read_reasoning()
        elif may_open and (yield from self._reader.take(self._patterns.reasoning_close)):  # it skips the thinking
            yield from self._reader.skip("\n")
        is_at_start = not reply.is_continued
        while True:
            if is_at_start and (yield from self._read_start_of_message()):
                continue
            if not (yield from self._read_content()):
                break
            is_at_start = True
        self._flush_spaces()

    def _read_reasoning(self) -> Reading[None]:
        yield from self._reader.pass_enclosed(self._reply.format.reasoning, functools.partial(self._emit, "reasoning"))
        self.reasoning_end = self._reader.offset
        yield from self._reader.skip("\n")

    def _read_start_of_message(self) -> Reading[bool]:
        """Reads what counts only here. Returns whether that was a whole message, so that another may start."""
        reader = self._reader
        patterns = self._patterns
        if (yield from self._read_calls(patterns.first_heads)):
            return True
        content = self._reply.format.content
        if content.open.strip():  # in a format of channels, reasoning is one more message
            if (yield from reader.take(patterns.reasoning_open)):
                yield from self._read_reasoning()
                return True
            if (yield from reader.take(patterns.content_open)):
                yield from reader.take_text(content.open.removeprefix(content.open.rstrip()))
        return False

    def _read_content(self) -> Reading[bool]:
        """Passes content on, up to and with some calls or the end of a message. Returns False at the reply's end."""
        reader = self._reader
        patterns = self._patterns
        start = patterns.any_start if self._reply.functions else patterns.boundary_start
        while (yield from reader.pass_to(start, self._emit_content)):
            if (yield from self._read_calls(patterns.marked_heads)) or (yield from self._read_call_as_object()):
                return True
            if (yield from reader.take(*patterns.boundaries)):
                return True
            reader.pass_on(1, self._emit_content)
        return False

    def _read_calls(self, first_heads: Sequence[_Head]) -> Reading[bool]:
        """Reads the calls that begin here, if any do."""
        reader = self._reader
        call = yield from self._read_head(first_heads)
        if not call:
            return False
        while call:
            yield from self._read_call(*call)
            yield from reader.take(*self._patterns.tails)
            call = yield from self._read_head(self._patterns.next_heads)
        yield from reader.take(*self._patterns.closings)
        yield from reader.skip()
        return True

    def _read_head(self, heads: Sequence[_Head]) -> Reading[tuple[str, CallSyntax] | None]:
        if not self._reply.functions:
            return None
        for head in heads:
            found = yield from self._reader.peek(head.pattern)
            if found and found["name"] in self._reply.functions:
                self._reader.position = found.end()
                return found["name"], head.syntax
        return None

    def _read_call(self, name: str, syntax: CallSyntax) -> Reading[None]:
        is_reported = self._begin_call(name)
        emit = functools.partial(self._emit, "arguments") if is_reported else lambda _: None
        is_whole = yield from ArgumentsParser(self._reader, syntax, self._reply.functions[name], emit).read()
        if is_reported:
            self.is_in_call = not is_whole

    def _read_call_as_object(self) -> Reading[bool]:
        """Reads a JSON call whose arguments are missing, come first, or are a string. It cannot be streamed."""
        reader = self._reader
        if not self._reply.functions or reader.offset < self._no_object_before:
            return False
        for start in self._patterns.object_starts:
            if found := (yield from reader.peek(start)):
                value, length = yield from peek_value(reader, skipped=len(found[0]))
                self._no_object_before = reader.offset + length
                call = _name_and_arguments(value)
                if not call or call[0] not in self._reply.functions:
                    return False
                reader.position += length
                if self._begin_call(call[0]):
                    self._emit("arguments", call[1])
                    self.is_in_call = False
                yield from reader.take(*self._patterns.object_ends)
                yield from reader.skip()
                return True
        return False

    def _begin_call(self, name: str) -> bool:
        """Returns whether the call is reported."""
        self._spaces.clear()
        self.num_calls += 1
        if self.num_calls > 1 and self._reply.one_call:
            return False
        self.is_in_call = True
        self._emit("call", name)
        return True

    def _emit_content(self, text: str) -> None:
        if self._reply.must_call:  # any content is the start of a call that was cut short
            return
        if not self._reply.functions:
            self._emit("content", text)
            return
        if words := text.rstrip():
            self._flush_spaces()
            self._emit("content", words)
        self._spaces.append(text[len(words) :])

    def _flush_spaces(self) -> None:
        self._emit("content", "".join(self._spaces))
        self._spaces.clear()

    def _emit(self, kind: PieceKind, text: str) -> None:
        if text:
            self._pieces.append(ReplyPiece(kind, text))


def _name_and_arguments(call: object) -> tuple[str, str] | None:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = typed_value(arguments, frozenset(["object"]))
    return (call["name"], json.dumps(arguments, ensure_ascii=False)) if isinstance(arguments, dict) else None


def joined(pieces: Iterable[ReplyPiece]) -> list[ReplyPiece]:
    """Joins neighbours that are parts of one text."""
    result: list[ReplyPiece] = []
    for kind, group in itertools.groupby(pieces, key=lambda piece: piece.kind):
        if kind == "call":
            result += group
        else:
            result.append(ReplyPiece(kind, "".join(piece.text for piece in group)))
    return result


def parse_reply(reply: ReplyFormat, text: str) -> list[ReplyPiece]:
    """Parses a whole reply."""
    return ReplyParser(reply).feed(text, is_last=True)


def calls_in(pieces: Sequence[ReplyPiece]) -> list[tuple[str, str]]:
    """Returns the name and the JSON arguments of each call of a whole reply."""
    return [
        (piece.text, after.text if after and after.kind == "arguments" else "")
        for piece, after in itertools.zip_longest(pieces, pieces[1:])
        if piece.kind == "call"
    ]
