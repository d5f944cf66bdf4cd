"""Writes the grammar of a function's arguments, in any syntax. Schemas here have been simplified.

JSON is enforced whole. In the other syntaxes the grammar holds names, types and listed values, and leaves rules for
strings, such as a pattern, to the check of the finished answer.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tune.engine.frontend.chat.formats.syntax import KEY, Arguments, LiteralArguments, TaggedArguments, TaggedValue
from tune.engine.frontend.chat.formats.writing import write_literal
from tune.engine.grammar.builder import SPACE, GrammarBuilder, literal
from tune.engine.grammar.schemas.inspection import ALL_TYPES, follow, parts_of, properties_of, types_of
from tune.engine.protocol import Json

_ANY_KEY = "/[a-zA-Z0-9_.-]{1,64}/"
_SINGLE_QUOTED = r"/'([^'\\]|\\.)*'/"
_PYTHON_CONSTANTS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_MAX_IN_ANY_ORDER = 64  # the bits of a rule's parameter
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs"}


class _Member(NamedTuple):
    """The rule for one argument, with its key."""

    rule: str
    is_required: bool


class ArgumentsGrammar:
    """Makes the expressions for one function's arguments. `names` counts the rules that refer to themselves.

    Arguments come in the schema's order, unless `is_any_order`. In a fixed order, an optional argument is lost if the
    model has passed its place.
    """

    def __init__(self, builder: GrammarBuilder, root: Json, names: Iterator[int], *, is_any_order: bool) -> None:
        self._builder = builder
        self._root = root
        self._names = names
        self._is_any_order = is_any_order
        self._raw_rules: dict[tuple[LiteralArguments, int], str] = {}  # by the id of their schema

    def expression(self, syntax: Arguments) -> str:
        match syntax:
            case TaggedArguments():
                gap = self._builder.text(syntax.separator)
                return self._members(self._root, gap, lambda key, each: self._tagged(syntax, key, each))
            case LiteralArguments():
                return self._literal_members(syntax, self._root, syntax.key, syntax.separator)
        return self._json_object()

    def _json_object(self) -> str:
        """llguidance's own JSON has a fixed order. That is enough where no argument can be left out."""
        root = self._root
        has_optional = root.get("properties", {}).keys() - set(root.get("required", ()))
        is_plain = root.keys() <= _PLAIN_OBJECT and root.get("additionalProperties") is False
        if not (self._is_any_order and is_plain and has_optional and 1 < len(root["properties"]) <= _MAX_IN_ANY_ORDER):
            return self._builder.schema(root)

        def member(key: str | None, schema: Any) -> str:
            return f'{literal(json.dumps(key, ensure_ascii=False))} {SPACE} ":" {SPACE} {self._json(schema)} {SPACE}'

        members = self._members(root, f'"," {SPACE}', member)
        return f'"{{" {SPACE} {members} "}}"'

    def _members(
        self, schema: Any, gap: str, member: Callable[[str | None, Any], str], *, is_sorted: bool = False
    ) -> str:
        """Returns the expression for an object's members. `member` takes a key, or None for any, and its schema."""
        rule = self._builder.rule
        parts = list(parts_of(schema, self._root))
        is_closed = any(part.get("additionalProperties") is False for part in parts[:2])
        if not is_closed or any("anyOf" in part or "patternProperties" in part for part in parts):
            one = rule(member(None, True))
            return rule(f"({one} ({gap} {one})*)?")
        required = {name for part in parts for name in part.get("required", ())}
        properties = [pair for pair in properties_of(schema, self._root).items() if pair[1] is not False]
        if is_sorted:
            properties.sort(key=lambda pair: pair[0].lower())
        members = [_Member(rule(member(key, each)), key in required) for key, each in properties]
        if self._is_any_order and 1 < len(members) <= _MAX_IN_ANY_ORDER:
            return self._in_any_order(members, gap)
        return self._in_order(members, gap)

    def _in_order(self, members: Sequence[_Member], gap: str) -> str:
        """From the last member to the first, makes rules for those from here on: as the first, and after another."""
        rule = self._builder.rule
        first = rest = ""
        for one, is_required in reversed(members):
            if is_required:
                first, rest = rule(f"{one} {rest}"), rule(f"{gap} {one} {rest}")
            else:
                first = rule(f"{one} {rest} | {first}" if first else f"({one} {rest})?")
                rest = rule(f"({gap} {one})? {rest}")
        return first

    def _in_any_order(self, members: Sequence[_Member], gap: str) -> str:
        """Uses a parametric rule of llguidance, whose parameter has a bit for each member that has come."""
        rest = f"rest_{next(self._names)}"
        bits = [f"bit_set({index})" for index, member in enumerate(members) if member.is_required]
        end = f'"" %if {functools.reduce("and({}, {})".format, bits)}' if bits else '""'
        more = (
            f"{gap} {one} {rest}::set_bit({index}) %if bit_clear({index})" for index, (one, _) in enumerate(members)
        )
        self._builder.define(f"{rest}::_", " | ".join([end, *more]))
        first = " | ".join(f"{one} {rest}::{1 << index:#x}" for index, (one, _) in enumerate(members))
        return self._builder.rule(first if bits else f'{first} | ""')

    def _keyed(self, text: str, key: str | None) -> str:
        if key is not None:
            return self._builder.text(text.replace(KEY, key))
        return f" {_ANY_KEY} ".join(map(self._builder.text, text.split(KEY)))

    def _tagged(self, syntax: TaggedArguments, key: str | None, schema: Any) -> str:
        types = types_of(schema, self._root)
        options = (self._tagged_value(marks, key, schema) for marks in syntax.values if marks.types & types)
        return " | ".join(options)

    def _tagged_value(self, marks: TaggedValue, key: str | None, schema: Any) -> str:
        builder = self._builder
        opening = self._keyed(marks.open, key)
        close = self._keyed(marks.close, key)
        types = types_of(schema, self._root)
        own_types = marks.types & types
        if "string" not in own_types:
            narrowed = schema if own_types == types else {"allOf": [schema, {"type": sorted(own_types)}]}
            # A template that prints a value has taught its model Python's spelling.
            constants = [] if self._listed(schema) else _python_constants(own_types)
            return f"{opening} ({' | '.join([self._json(narrowed), *constants])}) {close}"
        if words := self._listed(schema):
            texts = [word if isinstance(word, str) else json.dumps(word) for word in words]
            return f"{opening} {self._one_of(texts)} {close}"
        return f"{opening} {builder.text_up_to(marks.close.replace(KEY, key or ''))}"

    def _literal_members(self, syntax: LiteralArguments, schema: Any, before_value: str, separator: str) -> str:
        def member(key: str | None, each: Any) -> str:
            value = self._python_value(each) if syntax.is_python else self._raw_value(syntax, each)
            return f"{self._keyed(before_value, key)} ({value})"

        return self._members(schema, self._builder.text(separator), member, is_sorted=syntax.sorts_keys)

    def _python_value(self, schema: Any) -> str:
        """JSON is taken too, since nested values are mostly written so."""
        options = [self._json(schema)]
        types = types_of(schema, self._root)
        if words := self._listed(schema):
            return " | ".join([*options, self._one_of(list(map(repr, words)))])
        if "string" in types:
            options.append(_SINGLE_QUOTED)
        return " | ".join(options + _python_constants(types))

    def _raw_value(self, syntax: LiteralArguments, schema: Any) -> str:
        """Returns the rule for a value with raw strings and bare keys."""
        while isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = follow(self._root, schema["$ref"])
        key = (syntax, id(schema))
        if key not in self._raw_rules:
            self._raw_rules[key] = f"value_{next(self._names)}"
            self._builder.define(self._raw_rules[key], " | ".join(self._raw_options(syntax, schema)))
        return self._raw_rules[key]

    def _raw_options(self, syntax: LiteralArguments, schema: Any) -> Iterator[str]:
        builder = self._builder
        if words := self._listed(schema):
            yield self._one_of([write_literal(syntax, word) for word in words])
            return
        if isinstance(schema, dict) and schema.keys() == {"anyOf"}:
            yield from (self._raw_value(syntax, each) for each in schema["anyOf"] if each is not False)
            return
        types = types_of(schema, self._root)
        if "string" in types:
            yield f"{builder.text(syntax.quote)} {builder.text_up_to(syntax.quote)}"
        if scalars := types & {"number", "boolean", "null"}:
            yield self._json(schema if scalars == types else {"allOf": [schema, {"type": sorted(scalars)}]})
        if "array" in types:
            is_uniform = isinstance(schema, dict) and "prefixItems" not in schema and schema.get("items")
            item = self._raw_value(syntax, schema["items"] if is_uniform else True)
            yield f'"[" ({item} ("," {item})*)? "]"'
        if "object" in types:
            yield f'"{{" {self._literal_members(syntax, schema, f"{KEY}:", ",")} "}}"'

    def _listed(self, schema: Any) -> list[Any]:
        """Returns the values that a schema allows, if it lists them all."""
        words: list[Any] = []
        for part in parts_of(schema, self._root):
            if "const" in part or "enum" in part:
                words += [part["const"]] if "const" in part else part["enum"]
            elif part.get("type") == "null":
                words.append(None)
            elif not part.keys() & {"$ref", "anyOf", "allOf"}:
                return []
        return words if types_of(schema, self._root) != ALL_TYPES else []

    def _one_of(self, texts: Sequence[str]) -> str:
        options = " | ".join(self._builder.text(text) for text in texts if text)
        return f"({options}){'?' if '' in texts else ''}" if options else ""

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        refers = '"$ref"' in json.dumps(schema)
        return self._builder.schema(schema | {"$defs": self._root.get("$defs", {})} if refers else schema)


def _python_constants(types: frozenset[str]) -> list[str]:
    return [constant for name, constants in _PYTHON_CONSTANTS.items() if name in types for constant in constants]
