"""A server that one command runs for itself. Nothing restarts it, and no other command finds it."""

import math
import os
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import SchedulerConfig
from tune.engine.errors import ConfigError
from tune.engine.launch.local_engine import LocalEngine
from tune.engine.models.drafts.files import fetch
from tune.engine.models.loading import hub
from tune.engine.models.lora import lora_files
from tune.engine.runtime.children import API_KEY_VARIABLE, Ended, Event, Printed, Surroundings
from tune.engine.runtime.messages import Serving
from tune.engine.server.launch import start_api_server
from tune.tuner.deploy.external.server import ExternalServer
from tune.tuner.deploy.registry.listener import listen, port_of, url_of
from tune.tuner.deploy.supervisor.engine_control import EngineControl
from tune.tuner.recipe.schema import Recipe


@dataclass(frozen=True)
class TemporaryServer:
    url: str
    check: Callable[[], None]  # raises if a process has died
    engine: EngineControl | None = None  # an external server has none

    @property
    def notes(self) -> tuple[str, ...]:
        return self.engine.info.notes if self.engine else ()


def deploy(
    recipe: Recipe, progress: Callable[[str], None], *, deadline: float = math.inf
) -> AbstractContextManager[TemporaryServer]:
    """Yields once requests are served, and leaves nothing running. An external server has until `deadline` to start."""
    return _external(recipe, deadline) if recipe.external else _own(recipe, progress)


@contextmanager
def _own(recipe: Recipe, progress: Callable[[str], None]) -> Iterator[TemporaryServer]:
    def serving(limits: SchedulerConfig) -> Serving:
        config = recipe.engine.model_copy(update={"scheduler": limits})
        return Serving(config.model_dump_json(), os.environ.get(API_KEY_VARIABLE), adapters=adapters)

    def tell_servers(limits: SchedulerConfig) -> None:
        for server in servers:
            server.tell(serving(limits))

    if not recipe.cluster.is_one_machine:
        raise ConfigError(
            "this command starts a server of its own, on this machine alone. Add cluster=null, or bring the cluster "
            "up and give `tune bench` or `tune verify` its --base-url."
        )
    if not hub.model_spec(recipe.model, hub.locate(recipe.model, weights=False)).has_head:
        raise ConfigError(f"{recipe.model.name} only embeds, and this command measures generation")
    with listen(recipe.server) as listener:
        adapters = lora_files.resolve_all(recipe, folder := fetch(recipe))
        family = LocalEngine(recipe.engine, folder)
        try:
            family.start_replicas()
            given = (
                family.origin,
                family.wire,
                family.coordinator.name,
                recipe.server,
                listener,
                serving(recipe.scheduler),
            )
            servers = [
                family.adopt(partial(start_api_server, *given, rank)) for rank in range(recipe.server.api_servers)
            ]
            family.wait_until_ready(progress)
            members = family.coordinator.members
            family.check()
            engine = EngineControl(
                members[0].info, family.wire, [each.address for each in members], family.check, tell_servers
            )
            yield TemporaryServer(url_of(listener, recipe.server), family.check, engine)
        finally:
            family.stop()


@contextmanager
def _external(recipe: Recipe, deadline: float) -> Iterator[TemporaryServer]:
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
        yield TemporaryServer(url, server.check)


def on_free_port(recipe: Recipe) -> Recipe:
    """Returns the recipe for a server that only its own command uses."""
    plain = {"server.ssl_certfile": None, "server.ssl_keyfile": None}
    return recipe.changed({"server.host": "127.0.0.1", "server.port": 0} | plain)
