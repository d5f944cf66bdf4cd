"""How a setting is declared: the base of all config sections, and value types with units."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    WithJsonSchema,
)
from pydantic_core import ErrorDetails

from tune.engine.errors import ConfigError


class Section(BaseModel):
    """The base of a group of settings: immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def knob(default: Any, help: str, *, search: Sequence[int | str] = (), live: bool = False, **limits: Any) -> Any:
    """Declares a setting. `tune search` tries the values in `search`. A `live` one changes without a restart."""
    return Field(default, description=help, json_schema_extra={"search": list(search), "live": live}, **limits)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _auto_or_count(value: object) -> object:
    if value == "auto":
        return value
    if isinstance(value, int | str) and re.fullmatch(r"[1-9][0-9]{0,8}", str(value)):
        return int(value)
    raise ValueError("expected auto or a positive whole number")


def _auto_or_ids(value: object) -> object:
    if value == "auto":
        return value
    ids = value if isinstance(value, list | tuple) else [value]
    if not ids or not all(isinstance(each, int | str) and re.fullmatch(r"[0-9]{1,3}", str(each)) for each in ids):
        raise ValueError("expected auto or a list of GPU numbers, such as [0]")
    return tuple(int(str(each)) for each in ids)


def _auto_or_boolean(value: object) -> object:
    try:
        return value if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("expected auto, true or false") from None


class Span(NamedTuple):
    """A range of replica counts, within which the autoscaler follows the load."""

    min: int
    max: int

    def __str__(self) -> str:
        return f"{self.min} to {self.max}"

    @classmethod
    def of(cls, count: "int | Span") -> "Span":
        return count if isinstance(count, Span) else cls(count, count)


def _replicas(least: int, value: object) -> int | Span:
    """Reads a count from `least` up, or a range. A range whose ends are equal becomes a count."""

    def number(given: object, lowest: int) -> int:
        if not re.fullmatch(r"[0-9]{1,4}", str(given)) or not lowest <= int(str(given)) <= 1024:
            raise ValueError(f"expected a whole number from {lowest} to 1024, or a range such as {{min: 1, max: 4}}")
        return int(str(given))

    if isinstance(value, Span):
        value = value._asdict()
    if not isinstance(value, dict):
        return number(value, least)
    if not {"max"} <= value.keys() <= {"min", "max"}:
        raise ValueError("a range has the keys min and max")
    span = Span(number(value.get("min", 1), 1), number(value["max"], 1))
    if span.min > span.max:
        raise ValueError("min is above max")
    return span if span.min < span.max else span.max


def _replicas_schema(least: int) -> WithJsonSchema:
    count = {"type": "integer", "minimum": 1, "maximum": 1024}
    span = {"type": "object", "properties": {"min": count, "max": count}, "required": ["max"]}
    return WithJsonSchema({"anyOf": [count | {"minimum": least}, span | {"additionalProperties": False}]})


def percent_of(share: object) -> str:
    """Turns vLLM's gpu_memory_utilization, such as 0.9, into a cache.memory, such as 90%."""
    if not re.fullmatch(r"0?\.[0-9]+|1(\.0*)?", str(share)):
        raise ConfigError("gpu_memory_utilization must lie between 0 and 1")
    return f"{100 * float(str(share)):g}%"


_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def memory_bytes(size: str, available_bytes: int) -> int:
    """Reads `2GiB`, `500MB`, a number of bytes, or `90%` of what is available."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*|%)", size.strip().lower())
    if match and float(match[1]) > 0:
        digits, unit = match.groups()
        number = float(digits)
        if unit in _BYTES_PER_UNIT and (unit or "." not in digits):  # a bare 0.9 is surely not meant as bytes
            return int(number * _BYTES_PER_UNIT[unit])
        if unit == "%" and number <= 100:
            return int(number / 100 * available_bytes)
    raise ValueError("expected auto, a size such as 2GiB, or a share of the available memory such as 50%")


def _memory_size(value: object) -> str:
    if value != "auto" and memory_bytes(str(value), 0) < 1024 and str(value).strip().isdigit():
        raise ValueError("a bare number counts bytes; expected a size such as 2GiB, or a share such as 50%")
    return str(value)


def _size(value: object) -> str:
    with contextlib.suppress(ValueError):
        if memory_bytes(str(value), 0) >= 1024:
            return str(value)
    raise ValueError("expected a size of at least 1KiB, such as 10MiB")


_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def parse_duration_s(text: str) -> float:
    """Reads a time such as `500ms` or `2m`. A bare number is refused, since it could mean seconds or milliseconds."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+) *([a-z]+)", text.strip())
    if not match or match[2] not in _SECONDS_PER_UNIT:
        raise ValueError("expected a time with its unit, such as 500ms, 2s or 5m")
    if float(match[1]) == 0:
        raise ValueError("expected a time above zero")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _duration(text: str) -> str:
    parse_duration_s(text)
    return text


def parse_pause_s(text: str) -> float:
    """Reads a duration that may also be zero."""
    return 0.0 if re.fullmatch(r"0(\.0+)? *(m?s|m|h)?", text.strip()) else parse_duration_s(text)


def _pause(text: str) -> str:
    parse_pause_s(text)
    return text


def _number_or(pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "pattern": pattern}]})


# The types of knobs. pydantic alone would take true for 1.
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
AutoCount = Annotated[int | Literal["auto"], PlainValidator(_auto_or_count), _number_or("^auto$")]
_ID = {"type": "integer", "minimum": 0}
AutoIds = Annotated[
    tuple[int, ...] | Literal["auto"],
    PlainValidator(_auto_or_ids),
    PlainSerializer(lambda ids: ids),
    WithJsonSchema(
        {"anyOf": [{"const": "auto"}, _ID, {"type": "array", "items": _ID, "minItems": 1, "uniqueItems": True}]}
    ),
]
AutoBoolean = Annotated[
    bool | Literal["auto"], PlainValidator(_auto_or_boolean), WithJsonSchema({"enum": ["auto", True, False]})
]
_AS_WRITTEN = PlainSerializer(lambda count: count._asdict() if isinstance(count, Span) else count)
Replicas = Annotated[int | Span, PlainValidator(lambda value: _replicas(1, value)), _AS_WRITTEN, _replicas_schema(1)]
AnyReplicas = Annotated[int | Span, PlainValidator(lambda value: _replicas(0, value)), _AS_WRITTEN, _replicas_schema(0)]
MemorySize = Annotated[str, PlainValidator(_memory_size), _number_or("^(auto|[0-9.]+ *(%|([kKmMgGtT][iI]?)?[bB])?)$")]
Size = Annotated[str, PlainValidator(_size), _number_or("^[0-9.]+ *([kKmMgGtT][iI]?)?[bB]?$")]
_TIME_SCHEMA = WithJsonSchema({"type": "string", "pattern": f"^[0-9.]+ *({'|'.join(_SECONDS_PER_UNIT)})$"})
Duration = Annotated[str, AfterValidator(_duration), _TIME_SCHEMA]
Pause = Annotated[str, AfterValidator(_pause), _TIME_SCHEMA]


def format_bytes(size_bytes: float) -> str:
    if size_bytes >= 2**30:
        return f"{size_bytes / 2**30:.1f} GiB"
    if size_bytes >= 2**20:
        return f"{size_bytes / 2**20:.1f} MiB"
    return f"{size_bytes / 2**10:.1f} KiB"


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the known word that a misspelt one probably means, if any is similar enough."""
    return next(iter(difflib.get_close_matches(word, list(known), 1, cutoff)), None)


def describe(error: ErrorDetails) -> str:
    """Words one of pydantic's errors: what is wrong with the value, but not which key has it."""
    message = error["msg"].removeprefix("Value error, ")
    message = message[:1].lower() + message[1:]
    value = error["input"]
    return message if isinstance(value, dict | list | bytes) else f"{message}, got {value!r:.80}"
