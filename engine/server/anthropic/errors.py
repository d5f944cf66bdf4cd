"""Anthropic's shape for errors."""

from tune.engine.protocol import Json
from tune.engine.server.dialect.failure import HttpFailure

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def error_json(failure: HttpFailure) -> Json:
    kind = _KINDS.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
    # Anthropic's agents shorten their history when they meet these words.
    message = f"prompt is too long: {failure.message}" if failure.is_context_exceeded else failure.message
    error: Json = {"type": kind, "message": message}
    if failure.field == "thread":  # at this code, the SDK's tool runner goes on with whole histories
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
