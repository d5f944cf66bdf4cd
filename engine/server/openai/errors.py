"""OpenAI's shape for errors."""

from tune.engine.protocol import Json
from tune.engine.server.dialect.failure import HttpFailure


def error_json(failure: HttpFailure) -> Json:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": failure.code}}
