"""Sends an answer over HTTP, and aborts it when the client leaves."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tune.engine.errors import EngineError, RequestError
from tune.engine.frontend.generation import Generation
from tune.engine.frontend.streams import Frontend
from tune.engine.protocol import Json
from tune.engine.server.answers import Answer, error_json
from tune.engine.server.embeddings import EmbeddingAnswer
from tune.engine.server.metrics import Metrics
from tune.engine.server.trace import CLIENT_LEFT, Trace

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

    def __init__(
        self, frontend: Frontend, answer: Answer | EmbeddingAnswer, metrics: Metrics, on_done: Callable[[], None]
    ) -> None:
        super().__init__()
        self._frontend, self._answer, self._metrics, self._on_done = frontend, answer, metrics, on_done
        self._abandoned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(scope["trace"], receive))
        try:
            if isinstance(self._answer, Answer) and self._answer.streamed:
                await self._stream(self._answer, scope["trace"], send)
            else:
                await self._collect(scope, receive, send)
        except (RequestError, EngineError) as error:
            await json_response(*describe_failure(error))(scope, receive, send)
        finally:
            watcher.cancel()
            self._on_done()
            for generation in self._answer.generations:
                self._metrics.count_ending(generation)

    def _run(self, trace: Trace) -> AsyncGenerator[Generation, None]:
        return self._frontend.run(self._answer.generations, functools.partial(self._metrics.count_tokens, trace))

    async def _abort_on_disconnect(self, trace: Trace, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._abandoned, trace.status = True, CLIENT_LEFT
        for generation in self._answer.generations:
            self._frontend.abort(generation)

    async def _collect(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._run(scope["trace"]):
            pass
        if self._abandoned:
            return await Response(status_code=CLIENT_LEFT)(scope, receive, send)
        whole = await asyncio.to_thread(self._answer.whole) if self._answer.is_slow_to_write else self._answer.whole()
        return await json_response(whole)(scope, receive, send)

    async def _stream(self, answer: Answer, trace: Trace, send: Send) -> None:
        """The status waits for the first tokens, since the core may yet refuse a grammar."""
        started = False
        try:
            async with aclosing(self._run(trace)) as changes:
                async for generation in changes:
                    events = b"" if self._abandoned else _events(answer.chunks(generation))
                    if not started:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        started = True
                    if events:
                        await send({"type": "http.response.body", "body": events, "more_body": True})
            last = answer.last_chunks()
        except (RequestError, EngineError) as error:
            if not started:
                raise
            failure, trace.status = describe_failure(error)
            last = [failure]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})
