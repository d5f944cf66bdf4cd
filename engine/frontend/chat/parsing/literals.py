"""Reads a value that is written as JSON, as Python, or with raw strings and bare keys as by Gemma."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from typing import Any

from tune.engine.frontend.chat.parsing.reader import Reader, Reading
from tune.engine.grammar.schemas.inspection import json_type_of

INVALID = object()  # stands for a text that is no value
_MAX_DEPTH = 100
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^\s:,{}\[\]]*")
_NUMBER = re.compile(r"-?\d{1,64}(\.\d{1,64})?([eE][+-]?\d{1,3})?")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\.", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", "'": "'", '"': '"'}
_QUOTES = {quote: re.compile(rf"\\.|{quote}", re.DOTALL) for quote in "'\""}
_AFTER_INNER_STRING = re.compile(r"\s*(?:[,:\]}]|(?P<end>\Z))")


class Unfinished(ValueError):
    """The text ends inside a value."""


class LiteralReader:
    """A recursive descent over a text. It raises ValueError for what is no value."""

    def __init__(self, text: str, position: int = 0, *, raw_quote: str = "", is_complete: bool = True) -> None:
        self.position = position
        self._text = text
        self._raw_quote = raw_quote
        self._is_complete = is_complete

    def value(self, follower: re.Pattern[str] = _AFTER_INNER_STRING, depth: int = 0) -> Any:
        """Reads one value. `follower` matches what may come after a string; see `_string`."""
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        first = self._next_character()
        if first == "[":
            return self._items("]", lambda: self.value(depth=depth + 1))
        if first == "{":
            return dict(self._items("}", lambda: (self._key(), self.value(depth=depth + 1))))
        if self._is_at_string(first):
            return self._string(follower)
        return self._scalar()

    def _next_character(self) -> str:
        self._take(_SPACE)
        if self.position == len(self._text):
            raise Unfinished
        return self._text[self.position]

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self.position)
        assert found
        self.position = found.end()
        if self.position == len(self._text) and not self._is_complete:
            raise Unfinished
        return found[0]

    def _items(self, closing: str, read_item: Callable[[], Any]) -> list[Any]:
        self.position += 1
        items = []
        while self._next_character() != closing:
            items.append(read_item())
            if self._next_character() != closing:
                self._expect(",")
        self.position += 1
        return items

    def _expect(self, character: str) -> None:
        if self._next_character() != character:
            raise ValueError(f"expected {character}")
        self.position += 1

    def _key(self) -> str:
        is_quoted = self._is_at_string(self._next_character())
        key = self._string(_AFTER_INNER_STRING) if is_quoted else self._take(_BARE_KEY)
        self._expect(":")
        return key

    def _scalar(self) -> Any:
        word = self._take(_WORD)
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
            raise ValueError("expected a value")
        return int(word) if word.lstrip("-").isdigit() else float(word)

    def _is_at_string(self, first: str) -> bool:
        return first in _QUOTES or first == self._raw_quote[:1]

    def _string(self, follower: re.Pattern[str]) -> str:
        """Some templates write a string between quotes without escaping it.

        So a quote ends a string only if `follower` matches after it, and a string with a real line break is taken as it
        is. The follower's group `end` matches where the text runs out before that is clear.
        """
        quote = self._text[self.position]
        if quote not in _QUOTES:
            return self._raw_string()
        start = self.position + 1
        for found in _QUOTES[quote].finditer(self._text, start):
            after = follower.match(self._text, found.end()) if found[0] == quote else None
            if after and after["end"] is not None and not self._is_complete:
                break
            if after:
                self.position = found.end()
                text = self._text[start : found.start()]
                return text if "\n" in text else _ESCAPE.sub(_unescaped, text)
        raise Unfinished

    def _raw_string(self) -> str:
        start = self.position + len(self._raw_quote)
        if not self._raw_quote.startswith(self._text[self.position : start]):
            raise ValueError("expected a value")
        end = self._text.find(self._raw_quote, start)
        if end < 0:
            raise Unfinished
        self.position = end + len(self._raw_quote)
        return self._text[start:end]


def peek_value(
    reader: Reader, *, skipped: int = 0, raw_quote: str = "", follower: re.Pattern[str] = _AFTER_INNER_STRING
) -> Reading[tuple[Any, int]]:
    """Waits for the value that begins `skipped` characters on. Returns it, or INVALID, and how far it has looked."""
    while True:
        start = reader.position + skipped
        literal = LiteralReader(reader.text, start, raw_quote=raw_quote, is_complete=reader.is_complete)
        try:
            value = literal.value(follower)
        except Unfinished:
            if reader.is_complete:
                return INVALID, len(reader.text) - reader.position
            yield
        except ValueError:
            return INVALID, literal.position - reader.position
        else:
            return value, literal.position - reader.position


def _unescaped(found: re.Match[str]) -> str:
    escape = found[0]
    if len(escape) == 2:
        return _ESCAPED.get(escape[1], escape)
    if escape[1] == "x":
        return chr(int(escape[2:], 16))
    text: str = json.loads(f'"{escape}"')
    return text.encode(errors="replace").decode()  # half of a surrogate pair cannot be sent on


def typed_value(text: str, types: frozenset[str]) -> Any:
    """Returns the value of an argument that was written bare. It stays text unless it reads as another of `types`."""
    with contextlib.suppress(ValueError):
        reader = LiteralReader(text)
        value = reader.value()
        if not text[reader.position :].strip() and json_type_of(value) in types - {"string"}:
            return value
    return text
