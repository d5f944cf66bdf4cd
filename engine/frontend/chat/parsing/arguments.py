"""Reads a call's arguments in any syntax, and writes them out as JSON while they arrive."""

import functools
import re
from dataclasses import dataclass

import regex

from tune.engine.frontend.chat.formats.syntax import (
    KEY,
    CallSyntax,
    LiteralArguments,
    Marks,
    TaggedArguments,
    pieces_of,
)
from tune.engine.frontend.chat.formats.writing import write_json
from tune.engine.frontend.chat.parsing.literals import INVALID, peek_value, typed_value
from tune.engine.frontend.chat.parsing.reader import Emit, Reader, Reading, pattern_of
from tune.engine.grammar.schemas.inspection import property_types
from tune.engine.protocol import Json

_OUTSIDE_STRING = regex.compile(r'["{}]')
_INSIDE_STRING = regex.compile(r'["\\]')
_EMPTY_OBJECT = regex.compile(r"\{\s{0,64}\}")
_ANY_CHARACTER = regex.compile(r"[\s\S]")
# What follows an argument's string: the next argument, or the end of the call.
_AFTER_ARGUMENT = re.compile(
    r"\s{0,64}(?:,\s{0,64}[\w.-]{1,256}=|\)(?:\]|,\s{0,64}[\w.:/-]{1,128}\()|(?P<end>[)]?,?\s{0,64}[\w.:/-]{0,256}\Z))"
)


@dataclass(frozen=True)
class ArgumentsParser:
    """The parser of one call's arguments. `schema` is that of its function's parameters."""

    reader: Reader
    syntax: CallSyntax
    schema: Json
    emit: Emit

    def read(self) -> Reading[bool]:
        """Returns whether the arguments were whole. If not, the JSON that was emitted is unfinished too."""
        match self.syntax.arguments:
            case TaggedArguments() as tagged:
                return (yield from self._tagged(tagged))
            case LiteralArguments() as literal:
                return (yield from self._literal(literal))
        return (yield from self._json())

    def _json(self) -> Reading[bool]:
        reader = self.reader
        yield from reader.skip()
        if (yield from reader.take(_EMPTY_OBJECT)):
            self.emit("{}")
            return True
        depth = 0
        in_string = False
        while (yield from reader.pass_to(_INSIDE_STRING if in_string else _OUTSIDE_STRING, self.emit)):
            character = reader.text[reader.position]
            reader.pass_on(1, self.emit)
            if character == "\\":
                yield from reader.peek(_ANY_CHARACTER)
                reader.pass_on(1, self.emit)
            elif character == '"':
                in_string = not in_string
            else:
                depth += 1 if character == "{" else -1
                if depth == 0:
                    return True
        return False

    def _tagged(self, syntax: TaggedArguments) -> Reading[bool]:
        longest_first = sorted(syntax.values, key=lambda value: -len(value.open))
        before = ""
        while True:
            for value in longest_first:
                if found := (yield from self.reader.take(pattern_of(before + value.open, is_spaced=True))):
                    break
            else:
                return (yield from self._end(is_empty=not before))
            key = found["key"].strip()
            self._begin_argument(key, is_first=not before)
            before = syntax.separator or " "
            # Marks that only strings get say more than the schema does.
            types = value.types & property_types(self.schema, key) or value.types
            if not (yield from self._bare_value(Marks(value.open, value.close.replace(KEY, key)), types)):
                return False

    def _bare_value(self, marks: Marks, types: frozenset[str]) -> Reading[bool]:
        if types == {"string"}:
            return (yield from self._streamed_string(marks))
        parts: list[str] = []
        if is_whole := (yield from self.reader.pass_enclosed(marks, parts.append)):
            self.emit(write_json(typed_value("".join(parts), types)))
        return is_whole

    def _streamed_string(self, marks: Marks) -> Reading[bool]:
        self.emit('"')
        if is_whole := (yield from self.reader.pass_enclosed(marks, lambda text: self.emit(write_json(text)[1:-1]))):
            self.emit('"')
        return is_whole

    def _literal(self, syntax: LiteralArguments) -> Reading[bool]:
        before = ""
        while found := (yield from self.reader.take(pattern_of(before + syntax.key, is_spaced=True))):
            self._begin_argument(found["key"].strip(), is_first=not before)
            before = syntax.separator
            yield from self.reader.skip()
            if not syntax.is_python and (yield from self.reader.take_text(syntax.quote)):
                is_whole = yield from self._streamed_string(Marks(syntax.quote, syntax.quote))
            else:
                is_whole = yield from self._literal_value("" if syntax.is_python else syntax.quote)
            if not is_whole:
                return False
        return (yield from self._end(is_empty=not before))

    def _literal_value(self, raw_quote: str) -> Reading[bool]:
        value, length = yield from peek_value(self.reader, raw_quote=raw_quote, follower=_AFTER_ARGUMENT)
        if value is INVALID:
            return False
        self.reader.position += length
        self.emit(write_json(value))
        return True

    def _begin_argument(self, key: str, is_first: bool) -> None:
        self.emit(f"{'{' if is_first else ', '}{write_json(key)}: ")

    def _end(self, is_empty: bool) -> Reading[bool]:
        """Closes the object, if the call's tail begins here."""
        if not (yield from self.reader.peek(pattern_of(_start_of(self.syntax.tail), is_spaced=True))):
            return False
        self.emit("{}" if is_empty else "}")
        return True


@functools.cache
def _start_of(tail: str) -> str:
    """Returns so much of a tail as no argument begins with."""
    pieces = pieces_of(tail.lstrip())
    return "".join(pieces[: 2 if pieces[:1] == ["<"] else 1])
