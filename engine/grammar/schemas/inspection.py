"""Looks things up in a JSON Schema, which may be malformed."""

import itertools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tune.engine.protocol import Json

ALL_TYPES = frozenset(("string", "number", "boolean", "null", "array", "object"))
_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_PARTS = 256  # that are looked at for one value


def json_type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def walk(root: object) -> Iterator[Any]:
    """Yields every value in some JSON data, without recursion."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, dict):
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def follow(root: Any, pointer: str) -> Any:
    """Returns the node that a reference such as #/$defs/a names, or None."""
    first, *keys = unquote(pointer).split("/")
    node = root if first == "#" else None
    for key in keys:
        if isinstance(node, list) and key.isdecimal() and len(key) < 10 and int(key) < len(node):
            node = node[int(key)]
        else:
            node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def parts_of(schema: Any, root: Json) -> Iterator[Json]:
    """Yields a schema and all that describe the same value through $ref, allOf, anyOf and oneOf."""
    pending = [schema]
    seen = set()
    for node in itertools.islice(pending, _MAX_PARTS):
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            if isinstance(node.get("$ref"), str):
                pending.append(follow(root, node["$ref"]))
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(node.get(keyword), list):
                    pending += node[keyword][:_MAX_PARTS]


def types_of(schema: Any, root: Json) -> frozenset[str]:
    """Returns the types that a schema's value may have, with integers as numbers. If it names none, that is all."""
    types: set[str] = set()
    for part in parts_of(schema, root):
        named = part.get("type")
        types.update(str(each) for each in (named if isinstance(named, list) else [named]))
        if part.get("nullable") is True and named:
            types.add("null")
        values = [part["const"]] if "const" in part else part.get("enum")
        if isinstance(values, list):
            types.update(map(json_type_of, values[:_MAX_PARTS]))
    if "integer" in types:
        types.add("number")
    return ALL_TYPES & types or ALL_TYPES


def properties_of(schema: Any, root: Json) -> Json:
    """Returns the schemas of all properties that an object's schema names, in any of its parts."""
    found: Json = {}
    for part in parts_of(schema, root):
        if isinstance(part.get("properties"), dict):
            found |= {name: each for name, each in part["properties"].items() if found.get(name, True) is True}
    return found


def property_types(root: Json, name: str) -> frozenset[str]:
    """Returns the types that a property of the root object may have."""
    named = (part["properties"] for part in parts_of(root, root) if isinstance(part.get("properties"), dict))
    return types_of({"anyOf": [each[name] for each in named if name in each]}, root)
