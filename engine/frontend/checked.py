"""The base of what callers send, whose faults become a RequestError that names the field."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tune.engine.errors import RequestError
from tune.engine.knobs import describe, nearest


class Part(BaseModel):
    """A record inside a Checked one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, revalidate_instances="always")

    @model_validator(mode="before")
    @classmethod
    def _unknown_nulls_ask_for_nothing(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and any(value is None for value in fields.values()):
            return {name: value for name, value in fields.items() if value is not None or name in cls.model_fields}
        return fields


class Checked(Part):
    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
                raise cause from None
            field = ".".join(str(part)[:80] for part in first["loc"] if part != "[key]")
            if first["type"] not in ("extra_forbidden", "unexpected_keyword_argument"):
                raise RequestError(field, describe(first)) from None
            guess = nearest(field, set(self._known_fields()) - {field}, 0.8)
            raise RequestError(field, "is not a known field" + (f"; did you mean {guess}?" if guess else "")) from None

    @classmethod
    def _known_fields(cls) -> list[str]:
        return list(cls.model_fields)
