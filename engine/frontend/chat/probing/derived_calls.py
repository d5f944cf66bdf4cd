"""Derives from a template how its model writes calls. It renders calls that differ in one thing, and compares them."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from tune.engine.frontend.chat.formats.syntax import (
    ID,
    INDEX,
    KEY,
    NAME,
    Arguments,
    CallSyntax,
    JsonArguments,
    LiteralArguments,
    Marks,
    TaggedArguments,
    TaggedValue,
    pieces_of,
)
from tune.engine.frontend.chat.probing.derived_reasoning import MessageMarks
from tune.engine.frontend.chat.probing.pieces import common_end, common_start
from tune.engine.frontend.chat.probing.probe import ANSWER, IDS, KEYS, NAMES, VALUES, call, calling
from tune.engine.frontend.chat.probing.turns import TurnRenderer
from tune.engine.protocol import Json

_NUMBER = 424242
_TWO_LINES = f"{VALUES[0]}\n<{VALUES[1]}"  # which some templates enclose in marks of their own
# A value of each type, and a pattern for how JSON and Python write it.
_SAMPLES: list[tuple[str, Any, str]] = [
    ("number", _NUMBER, str(_NUMBER)),
    ("string", VALUES[0], VALUES[0]),
    ("string", _TWO_LINES, _TWO_LINES),
    ("boolean", True, "[Tt]rue"),
    ("null", None, "null|None"),
    ("array", [_NUMBER], rf"\[\s*{_NUMBER}\s*\]"),
    ("object", {"a": _NUMBER}, rf"\{{\s*['\"]?a['\"]?:\s*{_NUMBER}\s*\}}"),
]
_SLOT_OF = dict.fromkeys(NAMES, NAME) | dict.fromkeys(KEYS, KEY) | dict.fromkeys(IDS, ID)
_JSON_OBJECT = re.compile(rf'\{{\s*"\$KEY"\s*:\s*"(?:{"|".join(VALUES)})"\s*\}}')


class CallDeriver:
    """Derives the syntax of calls. The caller must check the result, which is only a guess for an unusual template."""

    def __init__(self, turns: TurnRenderer, marks: MessageMarks) -> None:
        self._turns = turns
        self._marks = marks

    def written(self, *calls: Json) -> str:
        """Returns what the model writes for these calls."""
        return self._marks.after_reasoning(self._turns.written(calling(*calls)))

    def syntax(self) -> CallSyntax | None:
        one = self._slotted(call())
        found = (JsonArguments(), _JSON_OBJECT) if _JSON_OBJECT.search(one) else self._keyed_arguments()
        if not found:
            return None
        arguments, span = found
        around = span.split(one)
        if len(around) != 2 or NAME not in around[0]:
            return None
        before, after = around[0].lstrip("\n"), around[1].rstrip()
        two = span.split(self._slotted(call(0), call(1))) if self._turns.traits.takes_parallel_calls else []
        if len(two) != 3:
            return CallSyntax(head=before, arguments=arguments, tail=after)
        head = common_end(before, two[1])
        tail = common_start(after, two[1].removesuffix(head)).rstrip()
        return CallSyntax(
            opening=before.removesuffix(head),
            head=head,
            arguments=arguments,
            tail=tail,
            separator=two[1].removesuffix(head).removeprefix(tail),
            closing=after.removeprefix(tail),
        )

    def joint(self, syntax: CallSyntax) -> str:
        """Returns what stands between a turn's content and its calls, if that is more than whitespace."""
        written = _with_slots(self._turns.written(calling(content=ANSWER))).partition(ANSWER)[2]
        joint, start, _ = written.partition((syntax.opening + syntax.head).strip())
        return joint.strip() if start else ""

    def _slotted(self, *calls: Json) -> str:
        return _with_slots(self.written(*calls))

    def _keyed_arguments(self) -> tuple[Arguments, re.Pattern[str]] | None:
        """Returns the syntax of arguments that are no JSON object, and the pattern of the probe's one argument."""
        parts = re.split("|".join(VALUES), self._slotted(call(arguments=dict(zip(KEYS, VALUES, strict=True)))))
        if len(parts) != 3:
            return None
        before, between, after = parts
        close = common_start(between, after).rstrip()
        opening = common_end(before.rpartition(NAME)[2], between.removeprefix(close))
        separator = between.removeprefix(close).removesuffix(opening)
        marks = self._marks_by_type(before.removesuffix(opening), after.removeprefix(close))
        number = next((each for each, types in marks.items() if "number" in types), None)
        if KEY not in opening or not close or not number:
            return None
        span = re.compile(f"{re.escape(opening)}(?:{'|'.join(VALUES)}){re.escape(close)}")
        if number.close:
            values = tuple(TaggedValue(each.open, each.close, frozenset(types)) for each, types in marks.items())
            return TaggedArguments(values, separator), span
        literal = LiteralArguments(key=number.open, separator=separator, quote=close)
        backwards = self.written(call(arguments=dict(zip(KEYS[::-1], VALUES, strict=True))))
        quoted = close.join(VALUES)
        has_bare_quotes = literal.is_python and f"{close}{quoted}" in self.written(call(arguments={KEYS[0]: quoted}))
        sorts_keys = backwards.find(KEYS[0]) < backwards.find(KEYS[1])
        return replace(literal, sorts_keys=sorts_keys, has_bare_quotes=has_bare_quotes), span

    def _marks_by_type(self, head: str, tail: str) -> dict[Marks, set[str]]:
        """Returns the marks that a single argument gets. A type whose value cannot be found gets a number's."""
        types = defaultdict[Marks, set[str]](set)
        for name, value, pattern in _SAMPLES:
            argument = self._slotted(call(arguments={KEYS[0]: value})).removeprefix(head).removesuffix(tail)
            if found := list(re.finditer(pattern, argument)):
                marks = Marks(argument[: found[-1].start()], argument[found[-1].end() :])
                if KEY in marks.open and (marks.close or name == "number"):
                    types[marks].add(name)
                    continue
            if types:
                next(iter(types.values())).add(name)
        return types


def _with_slots(text: str) -> str:
    """Puts slots in the places of the probe's names, keys and ids, and of the numbers that count calls."""
    text = re.sub("|".join(_SLOT_OF), lambda found: _SLOT_OF[found[0]], text)
    return "".join(INDEX if re.fullmatch("[0-9]", piece) else piece for piece in pieces_of(text))
