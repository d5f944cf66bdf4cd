"""The errors that callers are meant to handle. Their messages are written for users."""

from msgspec import Struct


class ConfigError(ValueError):
    """A recipe, setting or checkpoint cannot be used as given."""


class InvalidModelConfig(ConfigError):
    """A model's config.json makes no sense, as opposed to asking for something that is not supported."""


class NotEnoughMemory(ConfigError):
    """The settings need more memory than is available now."""


class RequestError(ValueError):
    """A request is refused. `field` names the field at fault, and `reason` is the message without it."""

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field
        self.reason = message


class ContextExceeded(RequestError):
    """A prompt does not fit the context. Agents look for this error, and then shorten their history."""


class EngineError(RuntimeError):
    """The engine failed while running, through no fault of a setting or a request."""


class Overloaded(EngineError):
    """A request was shed, since it could not have been answered within the SLOs."""

    def __init__(self, retry_after_s: float) -> None:
        super().__init__("the server is too busy to answer this request within its SLO (scheduler.shed)")
        self.retry_after_s = retry_after_s


# By their names on the wire. A subclass stands before its base, since the first match counts.
_KINDS: dict[str, type[ConfigError | EngineError]] = {
    "no memory": NotEnoughMemory,
    "bad input": ConfigError,
    "failed": EngineError,
}


class Failure(Struct, frozen=True, tag=True):
    """A ConfigError or EngineError in a form that can be sent to another process."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: ConfigError | EngineError) -> "Failure":
        return cls(next(kind for kind, known in _KINDS.items() if isinstance(error, known)), str(error))

    def error(self) -> ConfigError | EngineError:
        """Returns the exception to raise on the receiving side."""
        return _KINDS[self.kind](self.text)
