"""YAML as nested values that remember where they were written."""

import contextlib
import functools
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from tune.engine.errors import ConfigError
from tune.tuner.recipe.passwords import without_passwords

KeyPath = tuple[str, ...]

MAX_BYTES = 256 << 10
_MAX_VALUES = 20_000  # with aliases expanded
_MAX_DEPTH = 16
# Scalars stay text, for the schema to read by each knob's type: so `revision: 0123` keeps its zero.
# Under this key no schema says what they are.
_UNTYPED = ("model", "config")
# Mappings whose keys are the user's own.
_CHOSEN = (_UNTYPED, ("external", "params"), ("external", "env"), ("lora", "adapters"))
# Mappings whose own keys may hold dots.
_DOTTED = (("search", "space"), ("slo",), ("lora", "adapters"))


def _spelt(above: KeyPath, key: str) -> str:
    """A knob may be written with dashes, as in max-num-seqs. Names that users choose stay as they are."""
    is_chosen = above[:2] in _CHOSEN or key.startswith("external.params.")
    return key if is_chosen else key.replace("-", "_")


def _likely_cause(mark: Any) -> str | None:
    """Of a syntax error whose cause is hard to see."""
    text, at = (mark.buffer or "", mark.pointer) if mark else ("", 0)
    if text[at - 1 : at + 1] == "${":
        return "inside braces or brackets, put a ${VARIABLE} in quotes"
    if ":\xa0" in text:
        return f"line {text.partition(':' + chr(0xA0))[0].count(chr(10)) + 1} has a no-break space after its colon"
    return "indent with spaces, not tabs" if text[at : at + 1] == "\t" else None


@dataclass
class Document:
    """Layers of settings, each of which overrides those before it."""

    data: dict[str, Any] = field(default_factory=dict)
    _places: dict[KeyPath, str] = field(default_factory=dict)

    def place(self, path: KeyPath) -> str:
        """Says where a key was written, or else the nearest key above it."""
        while path and path not in self._places:
            path = path[:-1]
        return self._places.get(path, "recipe")

    def read(
        self, content: bytes, source: str, expected: str = "a recipe, such as `model: {name: OWNER/MODEL}`"
    ) -> None:
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{source}: a recipe is at most {MAX_BYTES >> 10} KiB")
        data = _Reader(source, self._places, numbered=True).read(content, ())
        if not isinstance(data, dict):
            raise ConfigError(f"{source}:1: expected {expected}")
        self.data, self._places[()] = data, f"{source}:1"

    def inherit(self, base: "Document") -> None:
        """Takes from `base` what is not said here. Mappings are merged, and lists are not.

        A section whose lines are all commented out says nothing.
        """

        def merged(below: Any, above: Any, is_section: bool = False) -> Any:
            if not (isinstance(below, dict) and isinstance(above, dict)):
                return below if above is None and is_section and isinstance(below, dict) else above
            return below | {key: merged(below.get(key), value, above is self.data) for key, value in above.items()}

        self.data, self._places = merged(base.data, self.data), base._places | self._places

    def override(self, assignment: str) -> None:
        """Applies `section.knob=value`. A value in brackets, braces or quotes is YAML."""
        key, _, text = assignment.partition("=")
        path, source = tuple(key.strip().split(".")), f"argument {without_passwords(assignment)}"
        for prefix in _DOTTED:
            if path[: len(prefix)] == prefix and len(path) > len(prefix):
                path = (*prefix, ".".join(path[len(prefix) :]))
        path = functools.reduce(lambda above, key: (*above, _spelt(above, key)), path, KeyPath())
        if not text.strip():
            raise ConfigError(f"{source}: the value is missing")
        is_yaml = text.lstrip()[0] in "[{\"'" or text == "null" or path[:2] == _UNTYPED
        self.set(path, _Reader(source, {}, numbered=False).read(text, path) if is_yaml else text, source)

    def set(self, path: KeyPath, value: object, source: str) -> None:
        self._places = {known: place for known, place in self._places.items() if known[: len(path)] != path}
        parent = self.data
        for depth, key in enumerate(path[:-1], 1):
            if not isinstance(parent.get(key), dict):
                parent[key], self._places[path[:depth]] = {}, source
            parent = parent[key]
        parent[path[-1]], self._places[path] = value, source


class _Reader:
    def __init__(self, source: str, places: dict[KeyPath, str], numbered: bool) -> None:
        self._source, self._places, self._numbered = source, places, numbered
        self._values = self._characters = 0

    def read(self, content: bytes | str, path: KeyPath) -> Any:
        try:
            node = yaml.compose(content, yaml.SafeLoader)
            return None if node is None else self._value(node, path, 0)
        except yaml.MarkedYAMLError as error:
            problem = ", ".join(filter(None, (error.context, error.problem)))
            problem = _likely_cause(error.problem_mark) or problem
            raise ConfigError(f"{self._at(error.problem_mark)}: not valid YAML: {problem}") from None
        except yaml.reader.ReaderError as error:
            line = content[: error.position].count(b"\n") + 1 if isinstance(content, bytes) else 1
            raise ConfigError(f"{self._source}:{line}: not UTF-8 text ({error.reason})") from None
        except RecursionError:
            raise ConfigError(f"{self._source}: nested more than {_MAX_DEPTH} levels deep") from None

    def _at(self, mark: Any) -> str:
        return f"{self._source}:{mark.line + 1}" if self._numbered and mark else self._source

    def _value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._values += 1
        self._characters += len(node.value) * isinstance(node, yaml.ScalarNode)
        if self._characters > 2 * MAX_BYTES:
            raise ConfigError(f"{self._at(node.start_mark)}: aliases expand it beyond {2 * MAX_BYTES >> 10} KiB")
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise ConfigError(f"{self._at(node.start_mark)}: more than {_MAX_DEPTH} levels or {_MAX_VALUES} values")
        if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
            raise ConfigError(f"{self._at(node.start_mark)}: the YAML tag {node.tag} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*path, str(index)), depth + 1) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null") or (path[:2] == _UNTYPED and node.tag.endswith((":bool", ":int", ":float"))):
            with contextlib.suppress(ValueError):  # 0x_ looks like a number to YAML, and is none
                return yaml.safe_load(node.value)
        if path[:2] == _UNTYPED and re.fullmatch(r"[0-9]*\.?[0-9]+[eE][-+]?[0-9]+", node.value):
            return float(node.value)  # YAML 1.1 takes 1e-5 for text
        return node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            place, key = self._at(key_node.start_mark), key_node.value
            if not isinstance(key, str):
                raise ConfigError(f"{place}: a key must be a plain name")
            inner = (*path, key := _spelt(path, key))
            if key in mapping:
                raise ConfigError(f"{place}: {'.'.join(inner)} is repeated; it is also at {self._places[inner]}")
            self._places[inner] = place
            mapping[key] = self._value(value_node, inner, depth + 1)
        return mapping
