"""${NAME} and ${NAME:-default} in a recipe's values. $${ stands for a plain ${."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.recipe.document import MAX_BYTES, Document

Place = tuple[str | int, ...]

# In a chat template, a dollar sign may stand before Jinja's {{, {% or {#.
_START = r"\$\{(?![{%#])"
_REFERENCE = re.compile(rf"\${_START}|{_START}(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^}}]*))?\}})?")
# These are written to studies and reports, and a name is read before any variable is known.
_FIXED = (("name",), ("version",), ("external", "params"), ("search",), ("certificate",))


def escaped(value: Any) -> Any:
    """Returns a value whose texts read back as they are."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(_START, "$${", value) if isinstance(value, str) else value


@dataclass
class Expansion:
    """Expands a document in place, and remembers what stood there."""

    document: Document
    environment: Mapping[str, str]
    templates: dict[Place, str] = field(default_factory=dict)
    used: dict[str, str] = field(default_factory=dict)
    _added: int = 0

    def run(self) -> None:
        self.document.data = self._value(self.document.data, ())

    def _value(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._value(inner, (*place, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._value(inner, (*place, index)) for index, inner in enumerate(value)]
        return _REFERENCE.sub(lambda match: self._text(match, place), value) if isinstance(value, str) else value

    def _text(self, match: re.Match[str], place: Place) -> str:
        if match[0] == "$${":
            return "${"
        path = tuple(map(str, place))
        where, name = f"{self.document.place(path)}: {'.'.join(path)}", match["name"]
        if not name:
            raise ConfigError(f"{where}: expected ${{NAME}} or ${{NAME:-default}}; write $${{ for a plain ${{")
        if any(place[: len(fixed)] == fixed for fixed in _FIXED):
            raise ConfigError(f"{where} cannot hold a variable; a KEY=VALUE argument can set it")
        if (text := self.environment.get(name)) is not None:
            self.used[name] = text
        if (text := text or (text if match["default"] is None else match["default"])) is None:
            raise ConfigError(f"{where}: the environment has no {name}; set it, or write ${{{name}:-DEFAULT}}")
        self.templates[place], self._added = match.string, self._added + len(text)
        if self._added > MAX_BYTES:
            raise ConfigError(f"{where}: variables may add at most {MAX_BYTES >> 10} KiB to a recipe")
        return text
