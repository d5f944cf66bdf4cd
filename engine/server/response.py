"""Sends an answer over HTTP at the pace of its client, and aborts it when the client leaves."""

import asyncio
import functools
import itertools
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tune.engine.errors import EngineError, RequestError
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.frontend.streams import Frontend
from tune.engine.protocol import Json
from tune.engine.server.http.json_pieces import PIECE_BYTES, json_parts, pieces
from tune.engine.server.limits.admission import Ticket
from tune.engine.server.metrics import Metrics
from tune.engine.server.openai.answers import Answer, error_json
from tune.engine.server.openai.embeddings import EmbeddingAnswer
from tune.engine.server.trace import CLIENT_LEFT, Trace

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def describe_failure(error: RequestError | EngineError) -> tuple[Json, int]:
    if isinstance(error, RequestError):
        return error_json(400, str(error), error.field), 400
    return error_json(503, str(error)), 503


def _events(chunks: Iterable[Json]) -> Iterator[bytes]:
    for chunk in chunks:
        yield b"data: "
        yield from json_parts(chunk)
        yield b"\n\n"


class Turns:
    """Long answers take turns, so that a pass of the event loop writes one piece however many there are."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            await asyncio.sleep(0)


class _PacedResponse(Response):
    """Closes its ticket in the end. Starlette's own responses notice a disconnect only while streaming, if at all."""

    def __init__(self, ticket: Ticket, turns: Turns) -> None:
        super().__init__()
        self._ticket = ticket
        self._turns = turns
        self._abandoned = False
        self._bytes_in_turn = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(scope["trace"], receive))
        try:
            await self._respond(scope["trace"], send)
        except (RequestError, EngineError) as error:
            await json_response(*describe_failure(error))(scope, receive, send)
        finally:
            watcher.cancel()
            self._ticket.close()

    async def _respond(self, trace: Trace, send: Send) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        self._abandoned = True

    async def _watch(self, trace: Trace, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        trace.status = CLIENT_LEFT
        self._abandon()

    async def _send_whole(self, content: Json, send: Send) -> None:
        """A short answer says its length, and a long one is sent in chunks."""
        rest = pieces(json_parts(content))
        if len(first := next(rest)) < PIECE_BYTES:
            headers = [*_JSON_HEADERS, (b"content-length", b"%d" % len(first))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first})
        else:
            await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
            await self._send_pieces(itertools.chain([first], rest), send)
            await send({"type": "http.response.body", "body": b""})

    async def _send_pieces(self, body: Iterable[bytes], send: Send) -> None:
        for piece in body:
            if self._abandoned:
                return
            if piece:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            self._bytes_in_turn += len(piece)
            if self._bytes_in_turn >= PIECE_BYTES:
                self._bytes_in_turn = 0
                await self._turns.wait()


class JsonResponse(_PacedResponse):
    """For content that may be large."""

    def __init__(self, content: Json, ticket: Ticket, turns: Turns) -> None:
        super().__init__(ticket, turns)
        self._content = content

    async def _respond(self, trace: Trace, send: Send) -> None:
        await self._send_whole(self._content, send)


class GenerationResponse(_PacedResponse):
    def __init__(
        self, frontend: Frontend, answer: Answer | EmbeddingAnswer, metrics: Metrics, ticket: Ticket, turns: Turns
    ) -> None:
        super().__init__(ticket, turns)
        self._frontend = frontend
        self._answer = answer
        self._metrics = metrics

    async def _respond(self, trace: Trace, send: Send) -> None:
        try:
            if isinstance(self._answer, Answer) and self._answer.streamed:
                await self._stream(self._answer, trace, send)
            else:
                await self._collect(trace, send)
        finally:
            for generation in self._answer.generations:
                self._metrics.count_ending(generation)

    def _abandon(self) -> None:
        super()._abandon()
        for generation in self._answer.generations:
            self._frontend.abort(generation)

    async def _run(self, trace: Trace) -> AsyncGenerator[Generation, None]:
        """The answers to a prompt leave the queue's count once all of them have ended."""
        generations = self._answer.generations
        unfinished = sum(len(each.choices) for each in generations)
        on_tokens = functools.partial(self._metrics.count_tokens, trace)
        async with aclosing(self._frontend.run(generations, on_tokens)) as changes:
            async for generation in changes:
                if generation.finished:
                    unfinished -= len(generation.choices)
                    self._ticket.set_open_answers(max(unfinished, 1))
                yield generation

    async def _collect(self, trace: Trace, send: Send) -> None:
        async for _ in self._run(trace):
            pass
        await self._send_whole({} if self._abandoned else self._answer.whole(), send)

    async def _stream(self, answer: Answer, trace: Trace, send: Send) -> None:
        """The status waits for the first tokens, since the core may yet refuse a grammar."""
        started = False
        try:
            async with aclosing(self._run(trace)) as changes:
                async for generation in changes:
                    if not started:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        started = True
                    if not self._abandoned:
                        await self._send_pieces(pieces(_events(answer.chunks(generation))), send)
            last = answer.last_chunks()
        except (RequestError, EngineError) as error:
            if not started:
                raise
            failure, trace.status = describe_failure(error)
            last = [failure]
        await send({"type": "http.response.body", "body": b"".join(_events(last)) + b"data: [DONE]\n\n"})
