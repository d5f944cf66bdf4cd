"""Writes one llguidance grammar for all that a reply may hold: reasoning, then content or tool calls."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from tune.engine.protocol import Json

# llguidance allows any amount by default, and a model that loves whitespace would never close its object.
_WHITESPACE = r"[ \t]|\r?\n[ \t]{0,24}"
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


def literal(text: str) -> str:
    """Returns the Lark expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class GrammarBuilder:
    """Collects the rules and the sub-grammars of one grammar.

    Its methods return Lark expressions, and raise ValueError for what cannot be one. The caller combines them into a
    start rule, and gives that to `finish`.
    """

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules = [r"TEXT: /(.|\n)*/"]
        self._parts: list[Json] = []

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._parts]}, allow_nan=False)

    def choice(self, options: Sequence[str]) -> str:
        return self._embed({"lark_grammar": "start: " + " | ".join(map(literal, options))})

    def regex(self, pattern: str) -> str:
        return self._embed({"lark_grammar": f"start: /{regex_to_lark(pattern, use_ascii='dw')}/"})

    def grammar(self, text: str) -> str:
        try:
            return self._embed({"lark_grammar": text if _LARK.search(text) else gbnf_to_lark(text)})
        except Exception as error:  # the converter raises plain Exception
            raise ValueError(f"has no Lark `start:` rule, and is not valid GBNF: {error}") from None

    def schema(self, schema: Json, *, compact: bool = False) -> str:
        _check(schema)
        spacing = {"whitespace_flexible": False} if compact else {"whitespace_pattern": _WHITESPACE}
        return self._embed({"json_schema": schema | {"x-guidance": spacing}})

    def marker(self, text: str) -> str:
        """Returns the expression for a tag such as <think>.

        If the model has a token for the tag, that is the token's id, since to llguidance an added token matches no
        text.
        """
        return f"<[{self._added_tokens[text]}]>" if text in self._added_tokens else literal(text)

    def text_up_to(self, marker: str) -> str:
        if marker in self._added_tokens:
            return f"TEXT {self.marker(marker)}"
        name = f"up_to_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: TEXT {literal(marker)}")
        return name

    def call(self, functions: Mapping[str, Json], key: str) -> str:
        """Returns the expression for {"name": ..., key: ...}. `functions` maps names to their arguments' schemas."""
        options = []
        for index, (name, schema) in enumerate(functions.items()):
            _check(schema)
            # With an id of its own, a schema's references still start from its root.
            properties = {"name": {"const": name}, key: {"$id": f"function-{index}.json"} | _as_arguments(schema)}
            options.append(
                {"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": False}
            )
        return self._embed({"json_schema": {"anyOf": options, "x-guidance": {"whitespace_pattern": _WHITESPACE}}})

    def _embed(self, part: Json) -> str:
        """Adds a sub-grammar, and returns a reference to it."""
        self._parts.append({"name": f"part_{len(self._parts)}", **part})
        return f"@{self._parts[-1]['name']}"


def _as_arguments(schema: Json) -> Json:
    """Returns a function's schema, closed to arguments that it does not name unless it says otherwise."""
    if schema.get("type", "object") != "object":
        raise ValueError(f"a function's parameters must have the type object, got {schema['type']!r:.40}")
    named = schema.get("properties", {})
    required = schema.get("required", [])
    plain = isinstance(named, dict) and isinstance(required, list) and not schema.keys() & _COMBINERS
    if plain and all(isinstance(name, str) and name in named for name in required):
        schema = {"additionalProperties": False} | schema
    return schema | {"type": "object"}


def _walk(root: object) -> Iterator[Any]:
    """Yields every value in some JSON data, without recursion."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, dict):
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _check(schema: Json) -> None:
    """Refuses what llguidance would take and get wrong: a constant that it rounds, and a loop of references."""
    loop_free: set[int] = set()
    for node in _walk(schema):
        if isinstance(node, dict):
            _check_constants(node)
            _check_references(schema, node, loop_free)


def _check_constants(node: Json) -> None:
    for value in _walk([node.get("const"), node.get("enum")]):
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"the constant {value!r:.40} is beyond 2^53 and would be rounded; write it as a string")


def _check_references(schema: Json, node: Any, loop_free: set[int]) -> None:
    """Follows the chain of $refs from `node`. `loop_free` gains the ids of its nodes, so none is followed twice."""
    chain: set[int] = set()
    while isinstance(node, dict) and isinstance(node.get("$ref"), str) and id(node) not in loop_free:
        pointer = node["$ref"]
        if id(node) in chain:
            raise ValueError(f"the $ref {pointer!r:.200} leads only back to itself")
        chain.add(id(node))
        node = _follow(schema, pointer)
    loop_free.update(chain)


def _follow(schema: Json, pointer: str) -> Any:
    """Returns the node that a JSON pointer into the schema names, or None."""
    first, *keys = unquote(pointer).split("/")
    node: Any = schema if first == "#" else None
    for key in keys:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
