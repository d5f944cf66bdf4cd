"""Rewrites a JSON Schema into the part of the standard that llguidance compiles.

It drops annotations, closes objects to the properties that they name, and widens what a grammar cannot enforce. An
answer to a widened schema must be checked against the original.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from tune.engine.grammar.schemas.inspection import ALL_TYPES, follow, parts_of, properties_of, walk
from tune.engine.grammar.schemas.patterns import enforceable_patterns
from tune.engine.protocol import Json

_MAX_EXACT_INTEGER = 2**53  # llguidance computes in doubles
_MAX_UNIQUE_VALUES = 5  # whose 326 orderings are listed
_MAX_LISTED_ARRAYS = 4  # in one schema
_MAX_LISTED_CHARACTERS = 200  # of such an array's values
_MAX_COPIED_NAMES = 1 << 17  # closing an object copies the names of all that it refers to
_COPIED = ("type", "const", "enum", "minLength", "maxLength", "minItems", "maxItems", "multipleOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COMBINERS = ("allOf", "anyOf", "oneOf")
_NOT_ENFORCED = (
    *("not", "if", "contains", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# pydantic's and OpenAPI's formats that say something of the text. Others, such as path or password, allow any.
_NARROWER_FORMATS = {"url": "uri", "ipvanyaddress": "ipv4", "idn-email": "email"}
_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_FORMAT_PATTERNS = {"base64": _BASE64, "byte": _BASE64} | {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in range(1, 9)
}


@dataclass(frozen=True)
class SimplifiedSchema:
    """A schema for the grammar. All its references point into its own $defs."""

    schema: Json
    is_widened: bool  # it allows values that the original does not


def simplified(schema: Json) -> SimplifiedSchema:
    """Raises ValueError for a schema that is faulty."""
    return _Simplifier(schema).run()


class _Simplifier:
    """One pass over a schema.

    A schema `is_alone` if no other describes the same value. Only then may it be closed, since the other may name more
    properties.
    """

    def __init__(self, root: Json) -> None:
        self._root = root
        self._is_widened = False
        self._num_listed_arrays = 0
        self._num_copied_names = 0
        self._def_names: dict[tuple[int, bool], str] = {}  # by the id of a reference's target, and `is_alone`
        self._targets: list[tuple[Any, bool]] = []  # in the order of their names
        self._loop_free: set[int] = set()
        self._named_nodes: dict[str, Json] | None = None

    def run(self) -> SimplifiedSchema:
        result = self._schema(self._root, is_alone=True)
        # The list grows meanwhile, so a long chain of references needs no recursion.
        defs = {f"d{index}": self._schema(*target) for index, target in enumerate(self._targets)}
        if not isinstance(result, dict):
            raise ValueError("no value can satisfy this schema")
        return SimplifiedSchema(result | {"$defs": defs} if defs else result, self._is_widened)

    def _schema(self, node: Any, is_alone: bool) -> Json | bool:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise ValueError(f"expected a schema, got {node!r:.40}")
        if node.get("not") in ({}, True):
            return False
        if node.get("nullable") is True:  # as OpenAPI spells it
            return {"anyOf": [self._schema(node | {"nullable": False}, is_alone), {"type": "null"}]}
        _check_type(node.get("type", []))
        _check_constants(node)
        self._is_widened |= any(node.get(keyword) is not None for keyword in _NOT_ENFORCED)
        parts_are_alone = is_alone and _num_descriptions(node) <= 1

        result = {keyword: node[keyword] for keyword in _COPIED if keyword in node}
        bounds = _bounds(node)
        exact_bounds = {keyword: value for keyword, value in bounds.items() if abs(value) < _MAX_EXACT_INTEGER}
        self._is_widened |= exact_bounds != bounds
        result |= exact_bounds | self._array(node, parts_are_alone) | self._object(node, parts_are_alone)
        for keyword in _COMBINERS:
            if keyword in node:
                result[keyword] = self._schemas(node[keyword], parts_are_alone)
        if "oneOf" in result:  # llguidance takes only branches that it can prove to be apart
            self._is_widened = True
            result.setdefault("allOf", []).append({"anyOf": result.pop("oneOf")})
        if "$ref" in node:
            result["$ref"] = self._reference(node, parts_are_alone)
        self._add_string_rules(node, result)
        return self._closed(node, result) if is_alone and (not parts_are_alone or "properties" in node) else result

    def _schemas(self, nodes: Any, is_alone: bool) -> list[Json | bool]:
        if not isinstance(nodes, list):
            raise ValueError(f"expected a list of schemas, got {nodes!r:.40}")
        return [self._schema(each, is_alone) for each in nodes]

    def _object(self, node: Json, is_alone: bool) -> Json:
        result: Json = {}
        for keyword in ("properties", "patternProperties"):
            if keyword in node:
                if not isinstance(node[keyword], dict):
                    raise ValueError(f"{keyword} must be an object")
                result[keyword] = {name: self._schema(each, is_alone) for name, each in node[keyword].items()}
        if "additionalProperties" in node:
            result["additionalProperties"] = self._schema(node["additionalProperties"], is_alone)
        required = node.get("required")
        if isinstance(required, list):  # an old draft has true or false here
            result["required"] = list(map(str, required))
        counts = {keyword: node[keyword] for keyword in ("minProperties", "maxProperties") if keyword in node}
        if counts and result.get("properties", {}).keys() - set(result.get("required", ())):
            self._is_widened = True  # llguidance cannot count optional properties
            return result
        return result | counts

    def _closed(self, node: Json, result: Json) -> Json:
        """Forbids the properties that a schema does not name, unless it says what other ones may be."""
        parts = list(parts_of(node, self._root))
        names = list(properties_of(node, self._root))
        listings = (part.get(keyword) for part in parts for keyword in ("properties", "required"))
        self._num_copied_names += sum(len(each) for each in listings if isinstance(each, dict | list))
        if self._num_copied_names > _MAX_COPIED_NAMES:
            raise ValueError(f"is too complex: its objects name more than {_MAX_COPIED_NAMES} properties in all")
        opens = ("additionalProperties", "patternProperties", "propertyNames", "minProperties", "if", "dependencies")
        if not names or any(keyword in part for part in parts for keyword in opens):
            return result
        names += [str(name) for part in parts if isinstance(part.get("required"), list) for name in part["required"]]
        properties = dict.fromkeys(names, True) | result.get("properties", {})
        return result | {"properties": properties, "additionalProperties": False}

    def _array(self, node: Json, is_alone: bool) -> Json:
        first, rest = node.get("prefixItems"), node.get("items")
        if isinstance(rest, list):  # as drafts before 2020 spell it
            first, rest = rest, node.get("additionalItems")
        result: Json = {}
        if first is not None:
            result["prefixItems"] = self._schemas(first, is_alone)
        if rest is not None:
            result["items"] = self._schema(rest, is_alone)
        if node.get("uniqueItems"):
            self._is_widened = True
            is_plain = first is None and node.get("type") == "array" and "anyOf" not in node
            if is_plain and (arrays := self._unique_arrays(rest)):
                result["anyOf"] = arrays
        return result

    def _unique_arrays(self, items: Any) -> list[Json]:
        """Returns a schema for each array without repeats, if its items have only a few values."""
        values = next((part["enum"] for part in parts_of(items, self._root) if "enum" in part), None)
        is_union = any("anyOf" in part or "oneOf" in part for part in parts_of(items, self._root))
        if is_union or not isinstance(values, list) or len(values) > _MAX_UNIQUE_VALUES:
            return []
        self._num_listed_arrays += 1
        if self._num_listed_arrays > _MAX_LISTED_ARRAYS or len(str(values)) > _MAX_LISTED_CHARACTERS:
            return []
        lengths = range(len(values) + 1)
        return [{"const": list(each)} for length in lengths for each in itertools.permutations(values, length)]

    def _add_string_rules(self, node: Json, result: Json) -> None:
        patterns = []
        if "pattern" in node:
            patterns = enforceable_patterns(str(node["pattern"]))
            self._is_widened |= patterns != [node["pattern"]]
        name = str(node.get("format"))
        name = _NARROWER_FORMATS.get(name, name)
        if name in _FORMATS:
            result["format"] = name
        elif name in _FORMAT_PATTERNS:
            patterns.append(_FORMAT_PATTERNS[name])
        if patterns:
            result["pattern"] = patterns[0]
        if patterns[1:]:
            result.setdefault("allOf", []).extend({"pattern": pattern} for pattern in patterns[1:])

    def _reference(self, node: Json, is_alone: bool) -> str:
        self._check_chain(node)
        target = self._target_of(node["$ref"])
        key = (id(target), is_alone)
        if key not in self._def_names:
            self._def_names[key] = f"#/$defs/d{len(self._targets)}"
            self._targets.append((target, is_alone))
        return self._def_names[key]

    def _target_of(self, reference: Any) -> Any:
        if self._named_nodes is None:
            nodes = [node for node in walk(self._root) if isinstance(node, dict)]
            self._named_nodes = {"": self._root}
            for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                self._named_nodes |= {prefix + each[keyword]: each for each in nodes if type(each.get(keyword)) is str}
        document, _, pointer = str(reference).partition("#")
        target = self._named_nodes.get(str(reference)) or follow(self._named_nodes.get(document), f"#{pointer}")
        if target is None:
            raise ValueError(f"the $ref {reference!r:.200} names nothing in this schema")
        return target

    def _check_chain(self, node: Any) -> None:
        """Refuses a loop of references, which llguidance would take and get wrong."""
        chain: set[int] = set()
        while isinstance(node, dict) and "$ref" in node and id(node) not in self._loop_free:
            if id(node) in chain:
                raise ValueError(f"the $ref {node['$ref']!r:.200} leads only back to itself")
            chain.add(id(node))
            node = self._target_of(node["$ref"])
        self._loop_free |= chain


def _num_descriptions(node: Json) -> int:
    """Returns how many schemas describe a node's value at once."""
    conjuncts = len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
    has_own = any(keyword in node for keyword in ("properties", "required", "items"))
    return conjuncts + has_own + sum(keyword in node for keyword in ("anyOf", "oneOf", "$ref"))


def _bounds(node: Json) -> Json:
    bounds = {keyword: node[keyword] for keyword in _BOUNDS if keyword in node}
    for exclusive, plain in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        # Draft 4 has a flag there.
        if isinstance(bounds.get(exclusive), bool) and bounds.pop(exclusive) and plain in bounds:
            bounds[exclusive] = bounds.pop(plain)
    for keyword, value in bounds.items():
        if not isinstance(value, int | float):
            raise ValueError(f"{keyword} must be a number")
    return bounds


def _check_type(named: Any) -> None:
    for name in named if isinstance(named, list) else [named]:
        if name not in (*ALL_TYPES, "integer"):
            raise ValueError(f"the type {name!r:.40} is not one of JSON Schema")


def _check_constants(node: Json) -> None:
    for value in walk([node.get("const"), node.get("enum")]):
        if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
            raise ValueError(f"the constant {value!r:.40} is beyond 2^53 and would be rounded; write it as a string")
