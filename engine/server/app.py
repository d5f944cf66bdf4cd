"""The routes."""

import asyncio
import secrets
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tune.engine.config import ServerConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.streams import Frontend
from tune.engine.server.answers import Answer, ChatAnswer, CompletionAnswer, error_json
from tune.engine.server.bodies import Body, ChatBody, CompletionBody
from tune.engine.server.response import GenerationResponse

MAX_BODY_BYTES = 8 << 20
# A larger body is parsed and tokenized on a thread, so that other streams go on meanwhile.
_INLINE_BODY_BYTES = 16 << 10


class Routes:
    def __init__(self, frontend: Frontend, server: ServerConfig, api_key: str | None) -> None:
        self._frontend, self._api_key = frontend, api_key
        self._names = server.served_model_name or (frontend.config.model.name,)
        self._capacity = frontend.config.scheduler.max_num_seqs + frontend.config.scheduler.max_queue
        self._admitted = 0
        self._started = int(time.time())

    async def health(self, request: Request) -> Response:
        self._require_engine()
        return Response()

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        info = self._frontend.info
        card = {"object": "model", "created": self._started, "owned_by": "tune"}
        limits = {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}
        return JSONResponse({"object": "list", "data": [{"id": name, **card, **limits} for name in self._names]})

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionAnswer)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatAnswer)

    async def _generate(self, request: Request, body_type: type[Body], answer_type: type[Answer]) -> Response:
        self._authorize(request)
        raw = await _read_body(request)
        self._require_engine()
        if self._admitted >= self._capacity:
            raise HTTPException(503, "the server's queue is full (scheduler.max_queue)", {"Retry-After": "1"})

        def prepare() -> Answer:
            body = body_type.parse(raw)
            if body.model and body.model not in self._names:
                raise HTTPException(404, f"model: {body.model!r:.200} is not served here; use {self._names[0]!r}")
            generation = self._frontend.intake.prepare(body.to_prompt(), body.to_params(), body.priority or 0)
            return answer_type(body, body.model or self._names[0], generation)

        self._admitted += 1
        try:
            answer = prepare() if len(raw) <= _INLINE_BODY_BYTES else await asyncio.to_thread(prepare)
        except BaseException:
            self._leave()
            raise
        return GenerationResponse(self._frontend, answer, self._leave)

    def _leave(self) -> None:
        self._admitted -= 1

    def _require_engine(self) -> None:
        if not self._frontend.alive:
            raise HTTPException(503, "the engine has stopped")

    def _authorize(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self._api_key and not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
            raise HTTPException(401, "send the server's API key as `Authorization: Bearer KEY`")


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return bytes(body)


def create_app(frontend: Frontend, server: ServerConfig, api_key: str | None) -> FastAPI:
    app, routes = FastAPI(openapi_url=None), Routes(frontend, server, api_key)
    app.add_route("/v1/completions", routes.completions, ["POST"])
    app.add_route("/v1/chat/completions", routes.chat_completions, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/health", routes.health, ["GET"])

    @app.exception_handler(RequestError)
    async def refuse(_: Request, error: RequestError) -> Response:
        return JSONResponse(error_json(400, str(error), error.field), 400)

    @app.exception_handler(HTTPException)
    async def fail(_: Request, error: HTTPException) -> Response:
        return JSONResponse(error_json(error.status_code, error.detail), error.status_code, error.headers)

    return app
