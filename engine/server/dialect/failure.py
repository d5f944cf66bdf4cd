"""A refused or failed request, before a dialect words it."""

from typing import NamedTuple, Self

from tune.engine.errors import ContextExceeded, EngineError, RequestError


class NotFound(RequestError):
    """A request names something that is not here. It gets a 404, where other RequestErrors get a 400."""


class UnknownModel(NotFound):
    """A request names a model that is not served here."""


_CODES = {UnknownModel: "model_not_found", ContextExceeded: "context_length_exceeded"}


class HttpFailure(NamedTuple):
    """What an error response says."""

    status: int
    message: str
    field: str | None = None
    code: str | None = None  # as OpenAI names it

    @classmethod
    def of(cls, error: RequestError | EngineError) -> Self:
        if isinstance(error, EngineError):
            return cls(503, str(error))
        return cls(404 if isinstance(error, NotFound) else 400, str(error), error.field, _CODES.get(type(error)))

    @property
    def is_context_exceeded(self) -> bool:
        return self.code == _CODES[ContextExceeded]
