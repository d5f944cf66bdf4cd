"""Writes the grammar of a reply's tool calls, and finds the texts that show that one has begun."""

import itertools
import re
from collections.abc import Container, Iterator, Mapping, Sequence

from tune.engine.frontend.chat.formats.reply import ReplyFormat
from tune.engine.frontend.chat.formats.syntax import ID, INDEX, NAME, Arguments, CallSyntax, is_tag, pieces_of
from tune.engine.frontend.inputs.guidance.arguments import ArgumentsGrammar
from tune.engine.grammar.builder import GrammarBuilder
from tune.engine.protocol import Json, Trigger

_SLOT = re.compile(f"({'|'.join(map(re.escape, (ID, INDEX)))})")
_SLOT_EXPRESSIONS = {ID: "/[a-zA-Z0-9_-]{1,32}/", INDEX: "/[0-9]{1,4}/"}


class CallsGrammar:
    """Makes the expressions for calls of some functions. `schemas` has their simplified parameters, by name.

    The arguments of those in `ordered` come in their schema's order.
    """

    def __init__(
        self, builder: GrammarBuilder, reply: ReplyFormat, schemas: Mapping[str, Json], ordered: Container[str]
    ) -> None:
        self._builder = builder
        self._reply = reply
        rule_numbers = itertools.count()
        self._functions = {
            name: ArgumentsGrammar(builder, schema, rule_numbers, is_any_order=name not in ordered)
            for name, schema in schemas.items()
        }
        self._arguments: dict[tuple[Arguments, str], str] = {}

    def forced(self) -> str:
        """Returns the expression for calls in the model's own spellings, from where its answer begins."""
        return " | ".join(self._calls(syntax, syntax.opening + syntax.head) for syntax in self._reply.format.calls)

    def triggered(self) -> str:
        """Returns the expression for calls in any spelling that is parsed, from where their trigger begins."""
        syntaxes = self._reply.format.all_calls
        return " | ".join(self._calls(syntax, (syntax.opening + syntax.head).lstrip()) for syntax in syntaxes)

    def _calls(self, syntax: CallSyntax, first_head: str) -> str:
        text = self._builder.text
        first = self._call(syntax, first_head)
        if self._reply.one_call or not self._reply.writes_several_calls:
            return f"{first} {text(syntax.closing)}"
        # A model that means to end with a line break must not be led into another call by it.
        return rf'{first} ({text(syntax.separator)} {self._call(syntax, syntax.head)})* {text(syntax.closing)} "\n"?'

    def _call(self, syntax: CallSyntax, head: str) -> str:
        options = []
        for name, arguments in self._functions.items():
            if (syntax.arguments, name) not in self._arguments:
                self._arguments[syntax.arguments, name] = arguments.expression(syntax.arguments)
            own = self._arguments[syntax.arguments, name]
            options.append(f"{self._filled(head, name)} {own} {self._filled(syntax.tail, name)}")
        return self._builder.rule(" | ".join(options))

    def _filled(self, text: str, name: str) -> str:
        parts = _SLOT.split(text.replace(NAME, name))
        return " ".join(_SLOT_EXPRESSIONS.get(part) or self._builder.text(part) for part in parts)


def triggers_of(reply: ReplyFormat) -> tuple[Trigger, ...]:
    tools = reply.format
    other_marks = [tools.reasoning.open, tools.reasoning.close, *tools.boundaries]
    triggers: dict[Trigger, None] = {}
    for syntax in tools.all_calls:
        marker = None if syntax.is_bare else _marker_of(syntax.lead, other_marks)
        if marker:
            triggers[Trigger(_without_last_bracket(marker, reply.markers))] = None
        elif not (syntax.is_bare and reply.is_continued):
            triggers |= dict.fromkeys(Trigger(text, syntax.is_bare) for text in _named_starts(syntax, reply.functions))
    return tuple(triggers)


def _marker_of(lead: str, other_marks: Sequence[str]) -> str | None:
    """Returns the shortest start of a call that holds a tag and is in no other mark, or else all up to its name."""
    pieces = pieces_of(lead.rstrip())
    first_end = next((index + 1 for index, piece in enumerate(pieces) if is_tag(piece)), len(pieces))
    starts = ("".join(pieces[:end]) for end in range(first_end, len(pieces) + 1))
    distinct = (start for start in starts if not any(start.rstrip() in mark for mark in other_marks))
    return next(distinct, None)


def _without_last_bracket(marker: str, tokens: Mapping[str, int]) -> str:
    """A tag that is no token may end in one that runs on, such as `>[`. So the grammar takes over before it."""
    is_text = not any(marker.endswith(token) for token in tokens)
    return marker[:-1] if is_text and is_tag(pieces_of(marker)[-1]) else marker


def _named_starts(syntax: CallSyntax, names: Mapping[str, Json]) -> Iterator[str]:
    """Yields the start of a call of each function, up to the first piece after its name."""
    before, _, after = (syntax.opening + syntax.head).lstrip().partition(NAME)
    if "$" not in before:
        for name in names:
            yield before + name + "".join(pieces_of(after)[:1])
