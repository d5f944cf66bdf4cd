"""Rewrites a tool's schema for a template that describes it in its own words. The grammar follows the original."""

import json
from typing import Any

from tune.engine.grammar.schemas.inspection import follow, json_type_of, parts_of, properties_of, walk
from tune.engine.protocol import Json

_MAX_GROWTH = 4  # inlining may add so many times a schema's own size
_MAX_DEPTH = 40
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_TYPES = ("string", "integer", "number", "boolean", "array", "object")


def with_references_inlined(schema: Json) -> Json:
    """Replaces each $ref by what it names. One that leads back into itself, or is one too many, is an object."""
    characters_left = _MAX_GROWTH * len(json.dumps(schema))

    def inlined(node: Any, above: tuple[int, ...]) -> Any:
        nonlocal characters_left
        if isinstance(node, list):
            return [inlined(each, above) for each in node]
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("$ref"), str):
            return {key: inlined(value, above) for key, value in node.items()}
        target = follow(schema, node["$ref"])
        own = {key: value for key, value in node.items() if key != "$ref"}
        if not isinstance(target, dict) or id(target) in above or len(above) > _MAX_DEPTH or characters_left < 0:
            return {"type": "object"} | own
        characters_left -= len(json.dumps(target))
        return inlined(target | own, (*above, id(target)))

    if not any(isinstance(node, dict) and "$ref" in node for node in walk(schema)):
        return schema
    try:
        return dict(inlined({key: value for key, value in schema.items() if key not in _DEFINITIONS}, (id(schema),)))
    except RecursionError:
        return schema


def with_plain_parameters(schema: Json) -> Json:
    """Gives each parameter just one type and a description, which then holds the rest of its schema as JSON."""
    schema = with_references_inlined(schema)
    properties = {name: _plain(each, schema) for name, each in properties_of(schema, schema).items()}
    required = schema.get("required")
    return {"type": "object", "properties": properties, "required": required if isinstance(required, list) else []}


def _plain(parameter: Any, root: Json) -> Json:
    rest = dict(parameter) if isinstance(parameter, dict) else {}
    description = str(rest.pop("description", ""))
    kind = next(
        (name for part in parts_of(parameter, root) for name in _types_in(part) if name in _PLAIN_TYPES), "string"
    )
    if rest != {"type": kind}:
        description = f"{description} {json.dumps(rest, ensure_ascii=False)}".lstrip()
    return {"type": kind, "description": description}


def _types_in(part: Json) -> list[Any]:
    named = part.get("type")
    values = part.get("enum")
    if named is None and isinstance(values, list):
        return [json_type_of(value) for value in values[:2]]
    return named if isinstance(named, list) else [named]
