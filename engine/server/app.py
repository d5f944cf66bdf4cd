"""The ASGI app: its paths, its middleware, and the responses for errors."""

import functools

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tune.engine.config.server import ServerConfig
from tune.engine.errors import EngineError, RequestError
from tune.engine.server import openapi
from tune.engine.server.dialect.failure import HttpFailure
from tune.engine.server.endpoints import ENDPOINTS
from tune.engine.server.failures import failure_response, json_response
from tune.engine.server.openapi import Operation
from tune.engine.server.origins import OriginGuard
from tune.engine.server.routes import Route, Routes


def create_app(routes: Routes, server: ServerConfig, is_on_loopback: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    if server.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=server.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    app.add_middleware(OriginGuard, server, is_on_loopback, has_key=lambda: bool(routes.serving.api_key))
    for operation, route in _operations(routes).items():
        app.add_route(operation.path, routes.with_key(route) if operation.needs_key else route, [operation.method])

    @app.exception_handler(RequestError)
    @app.exception_handler(EngineError)
    async def on_failure(request: Request, error: RequestError | EngineError) -> Response:
        return failure_response(request.url.path, HttpFailure.of(error))

    @app.exception_handler(404)
    async def on_unknown_route(request: Request, _: HTTPException) -> Response:
        known = ", ".join(each.paths[0] for each in ENDPOINTS if each.paths[0].startswith("/v1/"))
        message = f"there is no route {request.url.path[:200]!r}; try /v1/models, {known}"
        return failure_response(request.url.path, HttpFailure(404, message))

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        response = failure_response(request.url.path, HttpFailure(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response

    return app


def _operations(routes: Routes) -> dict[Operation, Route]:
    document = functools.cache(lambda: openapi.document(operations))

    async def describe(request: Request) -> Response:
        return json_response(document())

    operations = {
        Operation("POST", path, endpoint.summary, endpoint.body.records): routes.for_body(endpoint.body)
        for endpoint in ENDPOINTS
        for path in endpoint.paths
    }
    alive = "Returns 200 while the engine is alive."
    operations |= {
        Operation("POST", "/invocations", "Takes the body of another route, as SageMaker sends it.", ()): routes.invoke,
        Operation("GET", "/v1/responses/{response_id}", "Returns a stored response."): routes.stored_response,
        Operation("DELETE", "/v1/responses/{response_id}", "Deletes a stored response."): routes.delete_response,
        Operation("GET", "/v1/models", "Lists the model's names and its adapters."): routes.models,
        Operation("GET", "/v1/models/{name:path}", "Describes a model or an adapter."): routes.model,
        Operation("POST", "/reset_prefix_cache", "Empties the prefix cache."): routes.reset_prefix_cache,
        Operation("GET", "/metrics", "Returns the metrics, for Prometheus."): routes.prometheus,
        Operation("GET", "/version", "Returns the version of tune."): routes.version,
        Operation("GET", "/openapi.json", "Returns this document."): describe,
        Operation("GET", "/health", alive, needs_key=False): routes.health,
        Operation("GET", "/ping", alive, needs_key=False): routes.health,
        Operation("POST", "/ping", alive, needs_key=False): routes.health,
    }
    return operations
