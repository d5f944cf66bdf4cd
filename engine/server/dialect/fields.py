"""Reads the fields of a request's body. Each is honoured, refused, or ignored as a label that changes no answer."""

import functools
from collections.abc import Collection, Iterable, Mapping

from pydantic import BaseModel
from pydantic_core import from_json

from tune.engine.config.knobs import nearest
from tune.engine.errors import RequestError
from tune.engine.frontend.inputs.processor import Prompt
from tune.engine.protocol import Json

# Parsing holds the GIL, for a time that goes mostly into arrays and objects.
MAX_BRACKETS = 1 << 18
MAX_INLINE_CHOICES = 16  # with more, even a small body is prepared on a thread
MAX_LABELS = 64
_NEAR_MISS = 0.8  # how similar to a real field an unknown one must be, to count as misspelt
_NEAR_INNER_MISS = 0.7  # where there are few real ones

# Labels of the APIs themselves: they describe the caller, or pick one of a provider's backends. They are not logged.
_USUAL_LABELS = frozenset(
    (
        *("user", "metadata", "client_metadata", "safety_identifier", "request_id", "session_id", "service_tier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "guided_decoding_backend", "speed"),
    )
)


def read_fields(raw: bytes) -> Json:
    """Parses a body. Nulls are dropped, since they mean the default."""
    if len(raw) > MAX_BRACKETS and raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS:
        raise RequestError("body", f"has more than {MAX_BRACKETS} of the characters [ and {{")
    try:
        body = from_json(raw, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise RequestError("body", f"not valid JSON, or nested more than 200 deep: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("body", "expected a JSON object")
    return {name: value for name, value in body.items() if value is not None}


@functools.cache
def field_names(records: tuple[type[BaseModel], ...]) -> frozenset[str]:
    return frozenset(field.alias or name for record in records for name, field in record.model_fields.items())


def drop_labels(fields: Json, known: Collection[str], unsupported: Mapping[str, tuple[object, ...]]) -> list[str]:
    """Removes all fields but the `known` ones, and returns the names that are worth a line in the log.

    It refuses a near miss of a known field, and an `unsupported` one unless its value asks for nothing.
    """
    unknown = [name for name in fields if name not in known]
    if len(unknown) > MAX_LABELS + len(unsupported):
        raise RequestError("body", f"has more than {MAX_LABELS} unknown fields")
    labels = []
    for name in unknown:
        value = fields.pop(name)
        if name in unsupported:
            if value not in unsupported[name]:
                raise RequestError(name, "is not supported by this server")
        elif name not in _USUAL_LABELS:
            if guess := nearest(name[:80], known, _NEAR_MISS):
                raise RequestError(name[:80], f"is not a known field; did you mean {guess}?")
            labels.append(name[:80])
    return labels


def drop_inner_labels(parts: Iterable[tuple[str, object]], record: type[BaseModel]) -> list[str]:
    """Like `drop_labels`, for objects inside a body that are all one kind of record. Each comes with its place."""
    known = field_names((record,))
    labels: set[str] = set()
    for place, part in parts:
        if not isinstance(part, dict):
            continue
        for name in [name for name in part if name not in known]:
            if name not in labels and (guess := nearest(name[:80], known, _NEAR_INNER_MISS)):
                raise RequestError(f"{place}.{name:.80}", f"is not a known field; did you mean {guess}?")
            labels.add(name)
            if len(labels) > MAX_LABELS:
                raise RequestError(place, f"has more than {MAX_LABELS} unknown fields")
            del part[name]
    return sorted(name[:80] for name in labels)


def split_off(fields: Json, record: type[BaseModel]) -> Json:
    """Removes the fields of `record` from `fields`, and returns them."""
    return {name: fields.pop(name) for name in fields.keys() & field_names((record,))}


def take_texts(fields: Json, name: str) -> list[Prompt]:
    """Removes the field `name`, which holds one prompt or several, and returns them as a list."""
    given = fields.pop(name, None)
    if not isinstance(given, str | list):
        raise RequestError(name, "expected a string, a list of token ids, or a list of either")
    if isinstance(given, list) and given and all(isinstance(each, str | list) for each in given):
        return given
    return [given]
