"""Holds a recipe's listening socket, and starts its core and API server side by side; or runs its external server."""

import errno
import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from tune.engine.config import ServerConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.models import hub
from tune.engine.process import Children
from tune.tuner.deploy.control import EngineControl
from tune.tuner.deploy.external import ExternalServer
from tune.tuner.recipe.external import shell_line
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import parse_duration_s


@dataclass(frozen=True)
class Deployment:
    url: str
    watch: Callable[[], NoReturn]  # blocks until a process dies, then raises
    check: Callable[[], None]  # raises if one has died
    engine: EngineControl | None = None  # an external server has none

    @property
    def notes(self) -> tuple[str, ...]:
        return self.engine.info.notes if self.engine else ()


def deploy(
    recipe: Recipe, progress: Callable[[str], None], *, quiet: bool = True, deadline: float = math.inf
) -> AbstractContextManager[Deployment]:
    """Yields once requests are served. Nothing is left running afterwards.

    An external server's output is hidden if `quiet`, and its start is given up at `deadline`.
    """
    return _external(recipe, progress, quiet, deadline) if recipe.external else _own(recipe, progress)


@contextmanager
def _own(recipe: Recipe, progress: Callable[[str], None]) -> Iterator[Deployment]:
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
            engine = EngineControl(children.wait_until_ready(progress), children.launch.core_address, children.check)
            yield Deployment(_url(listener), children.wait_for_failure, children.check, engine)
        finally:
            children.stop()


@contextmanager
def _external(recipe: Recipe, progress: Callable[[str], None], quiet: bool, deadline: float) -> Iterator[Deployment]:
    assert recipe.external
    with _listen(recipe.server) as listener:  # finds a free port, or that the recipe's is taken
        url, port = _url(listener), listener.getsockname()[1]
    command, env = recipe.external.filled(recipe.model.name, recipe.server.host, port)
    progress(f"Running {shell_line(command, env)}")
    with closing(ExternalServer(command, env, quiet)) as server:
        timeout_s = min(parse_duration_s(recipe.external.start_timeout), deadline - time.monotonic())
        server.wait_until_ready(url + recipe.external.ready_path, timeout_s)
        yield Deployment(url, server.wait_for_failure, server.check)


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
