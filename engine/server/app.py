"""The routes."""

import functools
import importlib.metadata
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tune.engine.config.schema import EngineConfig, ServerConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.streams import Frontend
from tune.engine.protocol import Adapter, Json
from tune.engine.runtime.messages import Serving
from tune.engine.server.http.body_threads import Lanes
from tune.engine.server.limits.admission import Admission, Ticket
from tune.engine.server.limits.cost import Cost, longest_default_answer
from tune.engine.server.limits.shared_counters import SharedCounters
from tune.engine.server.metrics import Metrics
from tune.engine.server.openai.answers import Answer, ChatAnswer, CompletionAnswer, error_json
from tune.engine.server.openai.bodies import Body, ChatBody, CompletionBody, read_fields
from tune.engine.server.openai.embeddings import EmbeddingAnswer, EmbeddingBody
from tune.engine.server.openai.tokens import Content, DetokenizeBody, TokenizeBody
from tune.engine.server.origins import OriginGuard
from tune.engine.server.response import GenerationResponse, JsonResponse, Turns, describe_failure, json_response

# A larger body is parsed and tokenized on a thread, so that other streams go on meanwhile.
_INLINE_BODY_BYTES = 8 << 10

Route = Callable[[Request], Awaitable[Response]]
_Body = TypeVar("_Body", Body, EmbeddingBody)


class UnknownModel(RequestError):
    pass


class Routes:
    def __init__(self, frontend: Frontend, server: ServerConfig, serving: Serving, board: SharedCounters) -> None:
        self._frontend = frontend
        self._admission = Admission(board)
        self._lanes = Lanes()
        self._turns = Turns()
        self._names = server.served_model_name or (frontend.config.model.name,)
        self._started = int(time.time())
        self.metrics = Metrics(frontend, self._names[0], board)
        self.configure(serving)

    def configure(self, serving: Serving) -> None:
        config = EngineConfig.model_validate_json(serving.config_json)
        self.serving = serving
        self._admission.configure(config)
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
        return await self._convert(request, TokenizeBody.of)

    async def detokenize(self, request: Request) -> Response:
        return await self._convert(request, DetokenizeBody.of)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionAnswer)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatAnswer)

    async def embeddings(self, request: Request) -> Response:
        def prepare(body: EmbeddingBody, cost: Cost) -> EmbeddingAnswer:
            name, adapter = self._served(body.options.model)
            body.require_own_token_ids(self._frontend.tokenizer)
            intake, group = self._frontend.intake, _group_of(body)
            texts = (
                intake.prepare_embedding(each, body.params, adapter, field=body.prompt_field, group=group)
                for each in body.prompts
            )
            return EmbeddingAnswer(body, name, cost.counted(texts, body.prompt_field))

        return await self._run(request, EmbeddingBody, prepare)

    async def _convert(self, request: Request, read: Callable[[Json], TokenizeBody | DetokenizeBody]) -> Response:
        def answer(raw: bytes) -> Content:
            body = read(read_fields(raw))
            self._served(body.model)
            return body.answer(self._frontend)

        with self._ticket() as ticket:
            raw = await ticket.read_body(request)
            content = await self._lanes.run(raw, lambda: answer(raw))
            ticket.hold(content.held_bytes)
            return JsonResponse(content.json, ticket, self._turns)

    async def _generate(self, request: Request, body_type: type[Body], answer_type: type[Answer]) -> Response:
        def prepare(body: Body, cost: Cost) -> Answer:
            name, adapter = self._served(body.options.model)
            generations = self._frontend.intake.prepare_each(
                body.prompts,
                body.params,
                adapter,
                answer_field=body.answer_field,
                longest_default=functools.partial(longest_default_answer, body.params),
                group=_group_of(body),
            )
            return answer_type(body, name, cost.counted(generations, body.prompt_field))

        return await self._run(request, body_type, prepare)

    async def _run(
        self,
        request: Request,
        read: Callable[[Json], _Body],
        prepare: Callable[[_Body, Cost], Answer | EmbeddingAnswer],
    ) -> Response:
        request.scope["trace"].generates = True
        self._admission.require_place(answers=1)  # without waiting for the body
        with self._ticket() as ticket:
            raw, cost = await ticket.read_body(request), Cost()
            body = read(read_fields(raw)) if len(raw) <= _INLINE_BODY_BYTES else None
            ticket.take_places(body.num_answers if body else 1)
            if body and not body.is_slow_to_prepare:
                answer = prepare(body, cost)
            else:
                answer = await self._lanes.run(raw, lambda: prepare(body or read(read_fields(raw)), cost))
            if not body and cost.answers > 1:
                ticket.take_places(cost.answers)
            ticket.hold(cost.held_bytes)
            return GenerationResponse(self._frontend, answer, self.metrics, ticket, self._turns)

    @contextmanager
    def _ticket(self) -> Iterator[Ticket]:
        """Closes it if there is to be no response that would."""
        ticket = Ticket(self._admission)
        try:
            yield ticket
        except BaseException:
            ticket.close()
            raise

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


def _group_of(body: Body | EmbeddingBody) -> str | None:
    return secrets.token_hex(8) if body.num_answers > 1 else None


def create_app(routes: Routes, server: ServerConfig, is_on_loopback: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    if server.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=server.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    app.add_middleware(OriginGuard, server, is_on_loopback, has_key=lambda: bool(routes.serving.api_key))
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
