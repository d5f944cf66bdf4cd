"""Reads a text that is still arriving.

A parser over it is a generator, which yields whenever it cannot decide without more text. So it reads like a parser of
a whole text, and its result does not depend on where the text was cut.
"""

import functools
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

import regex

from tune.engine.frontend.chat.formats.syntax import (
    ID,
    INDEX,
    KEY,
    MAX_NAME_LEN,
    NAME,
    NAME_CHARACTER,
    Marks,
    pieces_of,
)

_Result = TypeVar("_Result")
Reading: TypeAlias = Generator[None, None, _Result]
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"
Emit: TypeAlias = Callable[[str], None]

_SHORT_CHARACTERS = 4096
_SPACE = r"\s{0,64}"
_SLOT_PATTERNS = {
    NAME: rf"(?P<name>{NAME_CHARACTER}{{1,{MAX_NAME_LEN}}})",
    KEY: r"(?P<key>[^\s/<>\"=,(){}][^\n<>\"=,(){}]{0,255}?)",
    ID: r"[\w-]{1,64}",
    INDEX: r"\d{1,9}",
}


@functools.cache
def pattern_of(text: str, *, is_spaced: bool = False, before: str = "") -> Pattern:
    """Returns the pattern for a format's text, which allows any whitespace between its pieces and takes none after.

    With `is_spaced` it also allows some in front. `before` is a pattern that must follow, and is not taken.
    """
    pieces = [piece for piece in pieces_of(text) if not piece.isspace()]
    pattern = _SPACE.join(_SLOT_PATTERNS.get(piece) or regex.escape(piece) for piece in pieces)
    if pieces and pieces[-1] in _SLOT_PATTERNS:  # it is complete only once something else follows
        pattern += rf"(?=(?!{NAME_CHARACTER})[\s\S])"
    return regex.compile(
        f"{_SPACE if is_spaced and pieces else ''}{pattern}{f'(?={_SPACE}{before})' if before else ''}"
    )


def any_of(characters: Iterable[str]) -> Pattern:
    """Returns the pattern for one of these characters."""
    escaped = regex.escape("".join(characters))
    return regex.compile(f"[{escaped}]" if escaped else "(?!)")


@functools.lru_cache(maxsize=256)
def _closing_patterns(close: str) -> tuple[Pattern, list[Pattern]]:
    """Returns the pattern for a closing mark's first character, and those for it with and without its space."""
    mark = close.lstrip()
    spaced = regex.compile(regex.escape(close.removesuffix(mark)) + pattern_of(mark).pattern)
    return any_of(close[:1] + mark[:1]), [spaced, pattern_of(mark)]


class Reader:
    """The text so far, and a position in it."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_complete = False  # no text will follow
        self._num_dropped = 0  # characters that came before `text`
        self._backlog: list[str] = []
        self._backlog_len = 0

    @property
    def is_at_end(self) -> bool:
        return self.position == len(self.text)

    @property
    def offset(self) -> int:
        """The position in the whole text."""
        return self._num_dropped + self.position

    def add(self, text: str, is_last: bool) -> bool:
        """Takes more text, and returns whether the parser should look at it now.

        A parser may read all that it holds back again. To keep the time linear, while it holds back much, new text
        waits until there is a quarter as much.
        """
        self._backlog.append(text)
        self._backlog_len += len(text)
        held = len(self.text) - self.position
        if not is_last and held > _SHORT_CHARACTERS and self._backlog_len < held // 4:
            return False
        self._num_dropped += self.position
        self.text = self.text[self.position :] + "".join(self._backlog)
        self.position = 0
        self.is_complete = is_last
        self._backlog.clear()
        self._backlog_len = 0
        return True

    def peek(self, pattern: Pattern) -> Reading["Match | None"]:
        """Returns the pattern's match here, if it has one. More text must not be able to lengthen a match."""
        while True:
            found = pattern.match(self.text, self.position, partial=not self.is_complete)
            if found is None or not found.partial:
                return found
            yield

    def take(self, *patterns: Pattern) -> Reading["Match | None"]:
        """Moves past the first of the patterns that matches here."""
        for pattern in patterns:
            if found := (yield from self.peek(pattern)):
                self.position = found.end()
                return found
        return None

    def take_text(self, text: str) -> Reading[bool]:
        """Moves past exactly this text, if it comes next."""
        while not self.text.startswith(text, self.position):
            rest = self.text[self.position : self.position + len(text)]
            if self.is_complete or not text.startswith(rest):
                return False
            yield
        self.position += len(text)
        return True

    def skip(self, characters: str = " \t\r\n") -> Reading[str]:
        """Moves past any of these characters, and returns them."""
        skipped = []
        while True:
            while not self.is_at_end and self.text[self.position] in characters:
                skipped.append(self.text[self.position])
                self.position += 1
            if self.is_complete or not self.is_at_end:
                return "".join(skipped)
            yield

    def pass_to(self, start: Pattern, emit: Emit) -> Reading[bool]:
        """Emits the text before the next character that matches `start`. Returns False if the text ends first."""
        while True:
            found = start.search(self.text, self.position)
            self.pass_on((found.start() if found else len(self.text)) - self.position, emit)
            if found or self.is_complete:
                return found is not None
            yield

    def pass_on(self, count: int, emit: Emit) -> None:
        if text := self.text[self.position : self.position + count]:
            self.position += len(text)
            emit(text)

    def pass_enclosed(self, marks: Marks, emit: Emit) -> Reading[bool]:
        """Emits the text between an opening mark, which was just read, and the closing one. Returns whether that came.

        Only the marks' own whitespace is left out, so that the template writes the same text again.
        """
        yield from self.take_text(marks.open.removeprefix(marks.open.rstrip()))
        start, patterns = _closing_patterns(marks.close)
        while (yield from self.pass_to(start, emit)):
            if (yield from self.take(*patterns)):
                return True
            self.pass_on(1, emit)
        return False
