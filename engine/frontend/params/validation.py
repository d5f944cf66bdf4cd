"""The base classes of what callers send. A fault in one becomes a RequestError that names the field."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tune.engine.config.knobs import describe, nearest
from tune.engine.errors import RequestError


class StrictModel(BaseModel):
    """A frozen record that refuses unknown fields, NaN and infinity. It is for use inside a RequestModel."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, revalidate_instances="always")

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_nulls(cls, fields: Any) -> Any:
        """Lets an unknown field pass if it is null, since it then asks for nothing."""
        if isinstance(fields, dict) and any(value is None for value in fields.values()):
            return {name: value for name, value in fields.items() if value is not None or name in cls.model_fields}
        return fields


def _fields_of(kind: Any) -> dict[str, Any]:
    """Returns the type of each field of the records in an annotation, such as `list[Tool] | None`."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        return {field.name: field.type for field in dataclasses.fields(kind)}
    return {name: found for each in get_args(kind) for name, found in _fields_of(each).items()}


def _fields_below(kind: Any, path: Sequence[int | str]) -> list[str]:
    """Returns the field names of the record at `path` inside `kind`."""
    for step in path:
        kind = _fields_of(kind).get(step) if isinstance(step, str) else kind
    return list(_fields_of(kind))


class RequestModel(StrictModel):
    """A StrictModel that raises RequestError for its first fault, and suggests a name for a misspelt field."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error")
            if isinstance(cause, RequestError):  # from one of our own validators
                raise cause from None
            field = ".".join(str(part)[:80] for part in first["loc"] if part != "[key]")
            if first["type"] not in ("extra_forbidden", "unexpected_keyword_argument"):
                raise RequestError(field, describe(first)) from None
            *parents, name = first["loc"]
            known = _fields_below(type(self), parents) if parents else self._known_fields()
            guess = nearest(str(name)[:80], set(known) - {name}, 0.7 if parents else 0.8)
            raise RequestError(field, "is not a known field" + (f"; did you mean {guess}?" if guess else "")) from None

    @classmethod
    def _known_fields(cls) -> list[str]:
        """Returns the names that may be suggested for an unknown field."""
        return list(cls.model_fields)
