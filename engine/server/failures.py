"""Words an error in the dialect of the route that was asked."""

import msgspec
from fastapi import Response

from tune.engine.server.anthropic import errors as anthropic
from tune.engine.server.dialect.failure import HttpFailure
from tune.engine.server.openai import errors as openai


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def failure_response(path: str, failure: HttpFailure) -> Response:
    dialect = anthropic if "/v1/messages" in path else openai
    return json_response(dialect.error_json(failure), failure.status)
