"""A server that one command runs for itself. Nothing restarts it, and no other command finds it."""

import math
import os
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from tune.engine.children import API_KEY_VARIABLE, API_SERVER, ENGINE, Children, Ended, Event, Printed, Surroundings
from tune.engine.config import SchedulerConfig
from tune.engine.knobs import parse_duration_s
from tune.engine.lifeline import Serving
from tune.engine.speculative.files import fetch
from tune.tuner.deploy.engine_control import EngineControl
from tune.tuner.deploy.external import ExternalServer
from tune.tuner.deploy.listener import listen, port_of, url_of
from tune.tuner.recipe.schema import Recipe


@dataclass(frozen=True)
class Deployment:
    url: str
    check: Callable[[], None]  # raises if a process has died
    engine: EngineControl | None = None  # an external server has none

    @property
    def notes(self) -> tuple[str, ...]:
        return self.engine.info.notes if self.engine else ()


def deploy(
    recipe: Recipe, progress: Callable[[str], None], *, deadline: float = math.inf
) -> AbstractContextManager[Deployment]:
    """Yields once requests are served, and leaves nothing running. An external server has until `deadline` to start."""
    return _external(recipe, deadline) if recipe.external else _own(recipe, progress)


@contextmanager
def _own(recipe: Recipe, progress: Callable[[str], None]) -> Iterator[Deployment]:
    def serving(limits: SchedulerConfig) -> Serving:
        return Serving(limits.model_dump_json(), os.environ.get(API_KEY_VARIABLE))

    with listen(recipe.server) as listener:
        children = Children(recipe.engine.model_dump_json(), fetch(recipe))
        try:
            children.start(ENGINE)
            launch = replace(children.launch, server_json=recipe.server.model_dump_json())
            launch = replace(launch, listener_fd=listener.fileno(), serving=serving(recipe.scheduler))
            server = children.start(API_SERVER, launch)
            info = children.wait_until_ready(progress)
            engine = EngineControl(info, launch.core_address, children.check, lambda new: server.tell(serving(new)))
            yield Deployment(url_of(listener, recipe.server), children.check, engine)
        finally:
            children.stop()


@contextmanager
def _external(recipe: Recipe, deadline: float) -> Iterator[Deployment]:
    assert recipe.external
    with listen(recipe.server) as listener:  # finds a free port, or that the recipe's is taken
        url, port = url_of(listener, recipe.server), port_of(listener)
    events = queue.SimpleQueue[Event]()

    def hear(event: Event) -> None:
        if not isinstance(event, Printed):
            events.put(event)

    timeout_s = min(parse_duration_s(recipe.external.start_timeout), deadline - time.monotonic())
    with closing(ExternalServer(recipe, url, port, timeout_s, hear, Surroundings(os.environ))) as server:
        if isinstance(event := events.get(), Ended):
            raise event.error
        yield Deployment(url, server.check)


def on_free_port(recipe: Recipe) -> Recipe:
    """Returns the recipe for a server that only its own command uses."""
    plain = {"server.ssl_certfile": None, "server.ssl_keyfile": None}
    return recipe.changed({"server.host": "127.0.0.1", "server.port": 0} | plain)
