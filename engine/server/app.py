"""The ASGI app: its paths, its middleware, and the responses for errors."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tune.engine.config.server import ServerConfig
from tune.engine.errors import RequestError
from tune.engine.server.openai.errors import describe_failure, error_json
from tune.engine.server.origins import OriginGuard
from tune.engine.server.response import json_response
from tune.engine.server.routes import Routes, UnknownModel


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
    async def on_bad_request(_: Request, error: RequestError) -> Response:
        if isinstance(error, UnknownModel):
            return json_response(error_json(404, str(error), error.field, "model_not_found"), 404)
        return json_response(*describe_failure(error))

    @app.exception_handler(404)
    async def on_unknown_route(request: Request, _: HTTPException) -> Response:
        paths = [getattr(route, "path", "") for route in app.routes]
        known = ", ".join(path for path in paths if path.startswith("/v1/"))
        return json_response(error_json(404, f"there is no route {request.url.path[:200]!r}; try {known}"), 404)

    @app.exception_handler(HTTPException)
    async def on_http_error(_: Request, error: HTTPException) -> Response:
        response = json_response(error_json(error.status_code, error.detail), error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app
