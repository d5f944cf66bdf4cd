"""The routes."""

import asyncio
import importlib.metadata
import secrets
import time
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from tune.engine.config import EngineConfig, ServerConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.streams import Frontend
from tune.engine.lifeline import Serving
from tune.engine.protocol import Adapter, Json
from tune.engine.server.answers import Answer, ChatAnswer, CompletionAnswer, error_json
from tune.engine.server.board import Board
from tune.engine.server.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody, read_fields
from tune.engine.server.embeddings import EmbeddingAnswer, EmbeddingBody
from tune.engine.server.metrics import Metrics
from tune.engine.server.response import GenerationResponse, describe_failure, json_response

MAX_BODY_BYTES = 8 << 20
# A larger body is parsed and tokenized on a thread, so that other streams go on meanwhile.
_INLINE_BODY_BYTES = 8 << 10

Route = Callable[[Request], Awaitable[Response]]
_Body = TypeVar("_Body", Body, EmbeddingBody)


class UnknownModel(RequestError):
    pass


class Routes:
    def __init__(self, frontend: Frontend, server: ServerConfig, serving: Serving, board: Board) -> None:
        self._frontend, self._board = frontend, board
        self._names = server.served_model_name or (frontend.config.model.name,)
        self._started = int(time.time())
        self.metrics = Metrics(frontend, self._names[0], board)
        self.configure(serving)

    def configure(self, serving: Serving) -> None:
        config = EngineConfig.model_validate_json(serving.config_json)
        self.serving = serving
        self._capacity = config.most_open_requests
        self._frontend.configure(config)
        self.metrics.attainment.set_limits(serving.limits_s)

    def with_key(self, route: Route) -> Route:
        async def guarded(request: Request) -> Response:
            given, key = request.headers.get("authorization", "").encode("latin-1"), self.serving.api_key
            # Hashes are compared, so that the time does not even depend on the key's length.
            if key and not secrets.compare_digest(sha256(given).digest(), sha256(f"Bearer {key}".encode()).digest()):
                raise HTTPException(401, "send the server's API key as `Authorization: Bearer KEY`")
            return await route(request)

        return guarded

    async def health(self, request: Request) -> Response:
        if not self._frontend.cores.alive:
            raise HTTPException(503, "the engine is not running")
        return Response()

    async def prometheus(self, request: Request) -> Response:
        return Response(self.metrics.text(), media_type="text/plain; version=0.0.4; charset=utf-8")

    async def version(self, request: Request) -> Response:
        return json_response({"version": importlib.metadata.version("tune-serve")})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, [*self._names, *self.serving.adapters]))})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._served(request.path_params["name"])[0]))

    async def reset_prefix_cache(self, request: Request) -> Response:
        self._frontend.reset_prefix_cache()
        return json_response({"success": True})

    async def tokenize(self, request: Request) -> Response:
        return await asyncio.to_thread(self._tokenize, await _read_body(request))

    async def detokenize(self, request: Request) -> Response:
        return await asyncio.to_thread(self._detokenize, await _read_body(request))

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionAnswer)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatAnswer)

    async def embeddings(self, request: Request) -> Response:
        def prepare(body: EmbeddingBody) -> EmbeddingAnswer:
            (name, adapter), intake = self._served(body.options.model), self._frontend.intake
            texts = [intake.prepare_embedding(each, body.params, adapter, "input") for each in body.prompts]
            return EmbeddingAnswer(body, name, texts)

        return await self._run(request, EmbeddingBody, prepare)

    def _tokenize(self, raw: bytes) -> Response:
        body = TokenizeBody.of(read_fields(raw))
        self._served(body.model)
        tokens = self._frontend.intake.read(body.prompt, body.params)[1]
        texts = list(map(self._frontend.tokenizer.token_text, tokens)) if body.return_token_strs else None
        limit = self._frontend.info.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": texts})

    def _detokenize(self, raw: bytes) -> Response:
        body = DetokenizeBody(**read_fields(raw))
        self._served(body.model)
        tokens = self._frontend.intake.token_ids("tokens", body.tokens)
        return json_response({"prompt": self._frontend.tokenizer.decode(tokens)})

    async def _generate(self, request: Request, body_type: type[Body], answer_type: type[Answer]) -> Response:
        def prepare(body: Body) -> Answer:
            (name, adapter), intake = self._served(body.options.model), self._frontend.intake
            generations = [intake.prepare(each, body.params, body.answer_field, adapter) for each in body.prompts]
            return answer_type(body, name, generations)

        return await self._run(request, body_type, prepare)

    async def _run(
        self, request: Request, read: Callable[[Json], _Body], prepare: Callable[[_Body], Answer | EmbeddingAnswer]
    ) -> Response:
        request.scope["trace"].generates = True
        self._require_room()  # without waiting for the body
        raw = await _read_body(request)
        self._require_room()
        self._board["admitted"] += 1
        try:
            body = read(read_fields(raw)) if len(raw) <= _INLINE_BODY_BYTES else None
            if body and not body.is_slow_to_prepare:
                answer = prepare(body)
            else:
                answer = await asyncio.to_thread(lambda: prepare(body or read(read_fields(raw))))
        except BaseException:
            self._leave()
            raise
        return GenerationResponse(self._frontend, answer, self.metrics, self._leave)

    def _leave(self) -> None:
        self._board["admitted"] -= 1

    def _served(self, name: str | None) -> tuple[str, Adapter | None]:
        adapter = self.serving.adapters.get(name or "")
        if name and name not in self._names and not adapter:
            others = ", or an adapter from /v1/models" * bool(self.serving.adapters)
            raise UnknownModel("model", f"{name!r:.200} is not served here; use {self._names[0]!r}{others}")
        return name or self._names[0], adapter

    def _card(self, name: str) -> Json:
        info, parent = self._frontend.info, {"parent": self._names[0]} if name in self.serving.adapters else {}
        limits = {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tune", **limits, **parent}

    def _require_room(self) -> None:
        if self._board.total("admitted") >= self._capacity:
            raise HTTPException(503, "the server's queue is full (scheduler.max_queue)", {"Retry-After": "1"})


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


def create_app(routes: Routes, server: ServerConfig) -> FastAPI:
    app = FastAPI(openapi_url=None)
    if server.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=server.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    for method, path, route in (
        ("POST", "/v1/completions", routes.completions),
        ("POST", "/v1/chat/completions", routes.chat_completions),
        ("POST", "/v1/embeddings", routes.embeddings),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
        ("POST", "/reset_prefix_cache", routes.reset_prefix_cache),
        ("GET", "/metrics", routes.prometheus),
        ("GET", "/version", routes.version),
    ):
        app.add_route(path, routes.with_key(route), [method])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/ping", routes.health, ["GET", "POST"])

    @app.exception_handler(RequestError)
    async def refuse(_: Request, error: RequestError) -> Response:
        if isinstance(error, UnknownModel):
            return json_response(error_json(404, str(error), error.field, "model_not_found"), 404)
        return json_response(*describe_failure(error))

    @app.exception_handler(404)
    async def point_the_way(request: Request, _: HTTPException) -> Response:
        known = ", ".join(path for each in app.routes if (path := getattr(each, "path", "")).startswith("/v1/"))
        return json_response(error_json(404, f"there is no route {request.url.path[:200]!r}; try {known}"), 404)

    @app.exception_handler(HTTPException)
    async def fail(_: Request, error: HTTPException) -> Response:
        response = json_response(error_json(error.status_code, error.detail), error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app
