"""The records that describe a tool format.

Every format writes a reply in this order, and may leave out any of the three parts:

    reasoning.open … reasoning.close
    content.open … content.close
    opening  head ARGUMENTS tail  separator  head ARGUMENTS tail  closing

The texts are literal, except for four slots: $NAME for the function, $KEY for an argument's name, $ID for a call's id,
and $INDEX for its number.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tune.engine.grammar.schemas.inspection import ALL_TYPES

NAME = "$NAME"
KEY = "$KEY"
ID = "$ID"
INDEX = "$INDEX"
SLOTS = (NAME, KEY, ID, INDEX)

NAME_CHARACTER = r"[\w.:/-]"
MAX_NAME_LEN = 128

_TAG = re.compile(r'<\|"\|>|<[^<>\s$"=]{1,64}>|\[/?[A-Z][A-Z_ ]{2,30}\]')
_PIECE = re.compile("|".join([*map(re.escape, SLOTS), _TAG.pattern, r"\s+", r"\w+", "."]), re.DOTALL)


def pieces_of(text: str) -> list[str]:
    """Splits a format's text into slots, tags such as <think> or [ARGS], words, runs of whitespace, and characters."""
    return _PIECE.findall(text)


def is_tag(piece: str) -> bool:
    return _TAG.fullmatch(piece) is not None


@dataclass(frozen=True)
class Marks:
    """What stands before and after some free text. Whitespace at their inner ends is not part of that text."""

    open: str = ""
    close: str = ""


@dataclass(frozen=True)
class JsonArguments:
    """Arguments as one JSON object."""


@dataclass(frozen=True)
class TaggedValue(Marks):
    """The marks around one argument, if its value has one of `types`. They hold its $KEY."""

    types: frozenset[str] = ALL_TYPES


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments as one tag each, as in <parameter=city>Oslo</parameter>. Strings are bare, and other values JSON."""

    values: tuple[TaggedValue, ...]
    separator: str = ""


@dataclass(frozen=True, kw_only=True)
class LiteralArguments:
    """Arguments as in a programming language, such as city="Oslo", days=2."""

    key: str  # what stands before a value, with the $KEY
    separator: str
    quote: str  # ' or " as in Python; any other encloses raw text, and then nested keys have no quotes
    sorts_keys: bool = False
    has_bare_quotes: bool = False  # a quote inside a string is not escaped, so no grammar can tell where that ends

    @property
    def is_python(self) -> bool:
        return self.quote in ("'", '"')


Arguments = JsonArguments | TaggedArguments | LiteralArguments


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """One way to write a reply's calls."""

    opening: str = ""
    head: str  # it holds the $NAME
    arguments: Arguments = JsonArguments()
    tail: str = ""
    separator: str = ""
    closing: str = ""

    @property
    def lead(self) -> str:
        """The text with which the first call begins, up to its first slot."""
        return (self.opening + self.head).partition("$")[0].lstrip()

    @property
    def is_bare(self) -> bool:
        """Whether no marker announces the calls. They then count only at the start of a message."""
        return not any(is_tag(piece) or piece in "<>`" for piece in pieces_of(self.lead))

    def texts(self) -> Iterator[str]:
        yield from (self.opening, self.head, self.tail, self.separator, self.closing)
        match self.arguments:
            case TaggedArguments(values, separator):
                yield separator
                yield from (text for value in values for text in (value.open, value.close))
            case LiteralArguments():
                yield from (self.arguments.key, self.arguments.quote)


THINK_TAGS = Marks("<think>", "</think>")


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model marks the reasoning, the content and the calls of its reply."""

    name: str
    calls: tuple[CallSyntax, ...]  # the first is the one that tune writes itself
    lookalikes: tuple[CallSyntax, ...] = ()  # that such models slip into. They are parsed, and never forced.
    reasoning: Marks = THINK_TAGS
    content: Marks = Marks()
    silent: tuple[str, ...] = ()  # more marks that begin or end a message, and are no part of its content

    @property
    def all_calls(self) -> tuple[CallSyntax, ...]:
        return self.calls + self.lookalikes

    @property
    def boundaries(self) -> list[str]:
        """The marks that are dropped from the content."""
        return [mark for mark in (self.content.open, self.content.close, *self.silent) if mark.strip()]

    def texts(self) -> Iterator[str]:
        yield from (self.reasoning.open, self.reasoning.close, *self.boundaries)
        for syntax in self.all_calls:
            yield from syntax.texts()
