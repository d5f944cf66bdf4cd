"""The errors that callers are meant to handle. Their messages are written for users."""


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
