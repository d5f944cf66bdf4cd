"""OpenAI's shape for errors."""

from tune.engine.errors import EngineError, RequestError
from tune.engine.protocol import Json


def error_json(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_failure(error: RequestError | EngineError) -> tuple[Json, int]:
    """Returns the body and the HTTP status for an error."""
    if isinstance(error, RequestError):
        return error_json(400, str(error), error.field), 400
    return error_json(503, str(error)), 503
