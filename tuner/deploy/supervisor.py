"""Holds a recipe's listening socket, and starts its core and API server side by side."""

import errno
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from tune.engine.config import ServerConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.models import hub
from tune.engine.process import Children
from tune.engine.protocol import EngineInfo
from tune.tuner.recipe.schema import Recipe


@dataclass(frozen=True)
class Deployment:
    url: str
    info: EngineInfo
    watch: Callable[[], NoReturn]  # blocks until a process dies, then raises


@contextmanager
def deploy(recipe: Recipe, progress: Callable[[str], None]) -> Iterator[Deployment]:
    """Yields once requests are served. Nothing is left running afterwards."""
    with _listen(recipe.server) as listener:
        progress("Finding the model")
        children = Children(recipe.engine.model_dump_json(), hub.locate(recipe.model))
        try:
            progress("Starting the engine")
            children.start("engine", "tune.engine.core_process")
            server = {"server_json": recipe.server.model_dump_json(), "listener_fd": listener.fileno()}
            children.start(
                "API server", "tune.engine.server.process", msgspec.structs.replace(children.launch, **server)
            )
            info = children.wait_until_ready(progress)
            yield Deployment(_url(listener), info, children.wait_for_failure)
        finally:
            children.stop()


def on_free_port(recipe: Recipe) -> Recipe:
    """Returns the recipe for a server that only its own command uses."""
    return recipe.changed({"server.host": "127.0.0.1", "server.port": 0})


def _listen(server: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
    try:
        return socket.create_server((server.host, server.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise EngineError(
                f"port {server.port} on {server.host} is taken. Stop what listens there, or add server.port=PORT."
            ) from error
        raise ConfigError(f"cannot listen on server.host={server.host}, server.port={server.port}: {error}") from error


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
