"""The handlers of the routes. `Routes._admit` is the path that every completion, chat and embedding takes."""

import functools
import importlib.metadata
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import TypeVar

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from tune.engine.config.schema import EngineConfig
from tune.engine.config.server import ServerConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.async_frontend import AsyncFrontend
from tune.engine.protocol import Adapter, Json
from tune.engine.runtime.messages import ApiServerSettings
from tune.engine.server.http.body_threads import BodyThreads
from tune.engine.server.limits.admission import AdmissionControl, Reservation
from tune.engine.server.limits.cost import RequestCost, default_max_tokens
from tune.engine.server.limits.shared_counters import SharedCounters
from tune.engine.server.metrics import Metrics
from tune.engine.server.openai.bodies import ChatBody, CompletionBody, GenerationBody, read_fields
from tune.engine.server.openai.embeddings import EmbeddingBody, EmbeddingResponseBuilder
from tune.engine.server.openai.response_builders import ChatResponseBuilder, CompletionResponseBuilder, ResponseBuilder
from tune.engine.server.openai.tokens import ConversionResult, DetokenizeBody, TokenizeBody
from tune.engine.server.response import GenerationResponse, JsonResponse, WriteThrottle, json_response

# A larger body is parsed and tokenized on a thread, so that other streams go on meanwhile.
_INLINE_BODY_BYTES = 8 << 10

Route = Callable[[Request], Awaitable[Response]]
_Body = TypeVar("_Body", GenerationBody, EmbeddingBody)


class UnknownModel(RequestError):
    """A request names a model that is not served here. It gets a 404, where other RequestErrors get a 400."""


class Routes:
    """The route handlers, and the state that they share."""

    def __init__(
        self, frontend: AsyncFrontend, server: ServerConfig, serving: ApiServerSettings, counters: SharedCounters
    ) -> None:
        self._frontend = frontend
        self._admission = AdmissionControl(counters)
        self._body_threads = BodyThreads()
        self._throttle = WriteThrottle()
        self._model_names = server.served_model_name or (frontend.config.model.name,)
        self._started = int(time.time())
        self.metrics = Metrics(frontend, self._model_names[0], counters)
        self.configure(serving)

    def configure(self, serving: ApiServerSettings) -> None:
        """Applies the settings that can change while the server runs."""
        config = EngineConfig.model_validate_json(serving.config_json)
        self.serving = serving
        self._admission.configure(config)
        self._frontend.configure(config)
        self.metrics.attainment.set_limits(serving.limits_s)

    def with_key(self, route: Route) -> Route:
        """Returns a route that first checks the API key, if the server has one."""

        async def guarded(request: Request) -> Response:
            given = request.headers.get("authorization", "").encode("latin-1")
            key = self.serving.api_key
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
        cards = [self._model_card(name) for name in (*self._model_names, *self.serving.adapters)]
        return json_response({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        name, _ = self._resolve_model(request.path_params["name"])
        return json_response(self._model_card(name))

    async def reset_prefix_cache(self, request: Request) -> Response:
        self._frontend.reset_prefix_cache()
        return json_response({"success": True})

    async def tokenize(self, request: Request) -> Response:
        return await self._convert_tokens(request, TokenizeBody.of)

    async def detokenize(self, request: Request) -> Response:
        return await self._convert_tokens(request, DetokenizeBody.of)

    async def completions(self, request: Request) -> Response:
        return await self._admit(request, CompletionBody, functools.partial(self._prepare, CompletionResponseBuilder))

    async def chat_completions(self, request: Request) -> Response:
        return await self._admit(request, ChatBody, functools.partial(self._prepare, ChatResponseBuilder))

    async def embeddings(self, request: Request) -> Response:
        return await self._admit(request, EmbeddingBody, self._prepare_embeddings)

    async def _admit(
        self,
        request: Request,
        parse: Callable[[Json], _Body],
        prepare: Callable[[_Body, RequestCost], ResponseBuilder | EmbeddingResponseBuilder],
    ) -> Response:
        """Reads, validates and admits a request. The response that it returns runs the generations."""
        request.scope["trace"].generates = True
        self._admission.require_queue_room(num_choices=1)  # without waiting for the body
        with self._reserve() as reservation:
            raw = await reservation.read_body(request)
            cost = RequestCost()
            if len(raw) <= _INLINE_BODY_BYTES:
                body = parse(read_fields(raw))
                reservation.reserve_choices(body.num_choices)
                if body.is_slow_to_prepare:
                    builder = await self._body_threads.run(raw, lambda: prepare(body, cost))
                else:
                    builder = prepare(body, cost)
            else:
                reservation.reserve_choices(1)  # until it is known how many there are
                builder = await self._body_threads.run(raw, lambda: prepare(parse(read_fields(raw)), cost))
                if cost.choices > 1:
                    reservation.reserve_choices(cost.choices)
            reservation.hold(cost.held_bytes)
            return GenerationResponse(self._frontend, builder, self.metrics, reservation, self._throttle)

    def _prepare(self, builder_type: type[ResponseBuilder], body: GenerationBody, cost: RequestCost) -> ResponseBuilder:
        """Makes a generation of each prompt, and adds it to `cost`. This may run on a thread."""
        name, adapter = self._resolve_model(body.options.model)
        generations = self._frontend.input_processor.prepare_each(
            body.prompts,
            body.params,
            adapter,
            structured_field=body.structured_field,
            default_max_tokens=functools.partial(default_max_tokens, body.params),
            group=_new_group(body),
        )
        return builder_type(body, name, cost.counted(generations, body.prompt_field))

    def _prepare_embeddings(self, body: EmbeddingBody, cost: RequestCost) -> EmbeddingResponseBuilder:
        name, adapter = self._resolve_model(body.options.model)
        body.require_own_token_ids(self._frontend.tokenizer)
        processor = self._frontend.input_processor
        group = _new_group(body)
        generations = (
            processor.prepare_embedding(prompt, body.params, adapter, field=body.prompt_field, group=group)
            for prompt in body.prompts
        )
        return EmbeddingResponseBuilder(body, name, cost.counted(generations, body.prompt_field))

    async def _convert_tokens(
        self, request: Request, parse: Callable[[Json], TokenizeBody | DetokenizeBody]
    ) -> Response:
        def convert(raw: bytes) -> ConversionResult:
            body = parse(read_fields(raw))
            self._resolve_model(body.model)
            return body.convert(self._frontend)

        with self._reserve() as reservation:
            raw = await reservation.read_body(request)
            result = await self._body_threads.run(raw, lambda: convert(raw))
            reservation.hold(result.held_bytes)
            return JsonResponse(result.json, reservation, self._throttle)

    @contextmanager
    def _reserve(self) -> Iterator[Reservation]:
        """Yields a new reservation, and closes it on an error. Otherwise the response closes it once it is sent."""
        reservation = Reservation(self._admission)
        try:
            yield reservation
        except BaseException:
            reservation.close()
            raise

    def _resolve_model(self, name: str | None) -> tuple[str, Adapter | None]:
        """Returns the name for the response, and the adapter if the name is one's."""
        adapter = self.serving.adapters.get(name or "")
        if name and name not in self._model_names and not adapter:
            message = f"{name!r:.200} is not served here; use {self._model_names[0]!r}"
            if self.serving.adapters:
                message += ", or an adapter from /v1/models"
            raise UnknownModel("model", message)
        return name or self._model_names[0], adapter

    def _model_card(self, name: str) -> Json:
        info = self._frontend.info
        card = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tune",
            "max_model_len": info.max_model_len,
            "vocab_size": info.vocab_size,
        }
        if name in self.serving.adapters:
            card["parent"] = self._model_names[0]
        return card


def _new_group(body: GenerationBody | EmbeddingBody) -> str | None:
    """Returns a name under which the scheduler gives all the choices of one HTTP request one share of the batch."""
    return secrets.token_hex(8) if body.num_choices > 1 else None
