"""Sends a generation over HTTP, and aborts it when the client leaves."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

import msgspec
from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tune.engine.errors import EngineError
from tune.engine.frontend.streams import Frontend
from tune.engine.server.answers import Answer, Json, error_json

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


class GenerationResponse(Response):
    """Starlette's own responses notice a disconnect only while streaming, if at all."""

    def __init__(self, frontend: Frontend, answer: Answer, on_done: Callable[[], None]) -> None:
        super().__init__()
        self._frontend, self._answer, self._on_done = frontend, answer, on_done

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._answer.streamed:
                await self._stream(send)
            else:
                await (await self._collect())(scope, receive, send)
        finally:
            watcher.cancel()
            self._on_done()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._frontend.abort(self._answer.generation)

    async def _collect(self) -> Response:
        try:
            async for _ in self._frontend.stream(self._answer.generation):
                pass
        except EngineError as error:
            return JSONResponse(error_json(503, str(error)), 503)
        return Response(msgspec.json.encode(self._answer.whole()), media_type="application/json")

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = b""
        try:
            async with aclosing(self._frontend.stream(self._answer.generation)) as deltas:
                async for delta in deltas:
                    events = _events(self._answer.chunks(delta))
                    if delta.finish_reason:
                        last = events
                    else:
                        await send({"type": "http.response.body", "body": events, "more_body": True})
        except EngineError as error:
            last = _events([error_json(503, str(error))])
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
