"""Sends an answer over HTTP, and aborts it when the client leaves."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tune.engine.errors import EngineError, RequestError
from tune.engine.frontend.streams import Frontend
from tune.engine.server.answers import Answer, Json, error_json

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def describe_failure(error: RequestError | EngineError) -> tuple[Json, int]:
    if isinstance(error, RequestError):
        return error_json(400, str(error), error.field), 400
    return error_json(503, str(error)), 503


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


class GenerationResponse(Response):
    """Starlette's own responses notice a disconnect only while streaming, if at all."""

    def __init__(self, frontend: Frontend, answer: Answer, on_done: Callable[[], None]) -> None:
        super().__init__()
        self._frontend, self._answer, self._on_done = frontend, answer, on_done
        self._abandoned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            await (self._stream(send) if self._answer.streamed else self._collect(scope, receive, send))
        except (RequestError, EngineError) as error:
            await json_response(*describe_failure(error))(scope, receive, send)
        finally:
            watcher.cancel()
            self._on_done()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._abandoned = True
        for generation in self._answer.generations:
            self._frontend.abort(generation)

    async def _collect(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._frontend.run(self._answer.generations):
            pass
        if self._abandoned:
            return await Response(status_code=499)(scope, receive, send)
        whole = await asyncio.to_thread(self._answer.whole) if self._answer.is_slow_to_write else self._answer.whole()
        return await json_response(whole)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        """The status waits for the first tokens, since the core may yet refuse a grammar."""
        started = False
        try:
            async with aclosing(self._frontend.run(self._answer.generations)) as changes:
                async for generation in changes:
                    events = b"" if self._abandoned else _events(self._answer.chunks(generation))
                    if not started:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        started = True
                    if events:
                        await send({"type": "http.response.body", "body": events, "more_body": True})
            last = self._answer.last_chunks()
        except (RequestError, EngineError) as error:
            if not started:
                raise
            last = [describe_failure(error)[0]]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})
