"""The errors that callers are meant to handle. Their messages are written for users."""

from msgspec import Struct


class ConfigError(ValueError):
    """A recipe, setting or checkpoint cannot be used as given."""


class NotEnoughMemory(ConfigError):
    """The settings need more memory than is available now."""


class RequestError(ValueError):
    """One request is refused; `field` names its faulty part."""

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.reason = field, message


class EngineError(RuntimeError):
    """Something failed while running."""


_KINDS: dict[str, type[ConfigError | EngineError]] = {
    "no memory": NotEnoughMemory,
    "bad input": ConfigError,
    "failed": EngineError,
}


class Failure(Struct, frozen=True, tag=True):
    """An error on its way to another process."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: ConfigError | EngineError) -> "Failure":
        return cls(next(kind for kind, known in _KINDS.items() if isinstance(error, known)), str(error))

    def error(self) -> ConfigError | EngineError:
        return _KINDS[self.kind](self.text)
