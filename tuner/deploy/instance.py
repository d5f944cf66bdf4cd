"""The processes that serve one version of a recipe. During an update, a deployment has two instances."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec.structs import replace

from tune.engine.children import API_SERVER, ENGINE, Child, Listener
from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.knobs import parse_duration_s
from tune.engine.lifeline import Drain, Launch, Serving
from tune.tuner.deploy.changes import Spec, has_same_weights
from tune.tuner.deploy.engine_control import EngineControl
from tune.tuner.deploy.external import ExternalServer
from tune.tuner.deploy.keeper import Keeper, Kept
from tune.tuner.deploy.listener import is_exposed, port_of, url_of
from tune.tuner.deploy.log import Log

_EXIT_WITHIN_S = 3.0  # of the end of a grace period


class Instance(ABC):
    """Owns its descriptor of the listening socket. Its last keeper's process is the one that clients reach."""

    keepers: list[Keeper]

    def __init__(self, spec: Spec, listener: socket.socket, socket_folder: str, log: Log) -> None:
        self.spec, self.listener, self.ceilings, self.is_draining = spec, listener, spec.recipe.scheduler, False
        self.url, self.port = url_of(listener, spec.recipe.server), port_of(listener)
        self.is_exposed, self.closed = is_exposed(listener), asyncio.Event()
        self._socket_folder, self._log = socket_folder, log

    @property
    def front(self) -> Keeper:
        return self.keepers[-1]

    @abstractmethod
    def warnings(self) -> list[str]: ...

    async def start(self, progress: Callable[[str], None]) -> None:
        """A first start that fails is not tried again. It leaves nothing running then, nor if it is cancelled."""
        for keeper in self.keepers:
            keeper.start(progress)
        ends = [asyncio.create_task(keeper.ended.wait()) for keeper in self.keepers]
        waits = [asyncio.create_task(self._all_ready()), *ends]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if failed := [keeper for keeper in self.keepers if keeper.ended.is_set()]:
                raise failed[0].error
        except BaseException:
            await self._close()
            raise
        finally:
            for wait in waits:
                wait.cancel()

    async def serve(self) -> None:
        """Returns once it has drained, and raises if a keeper gives up."""
        *others, front = (asyncio.create_task(keeper.keep()) for keeper in self.keepers)
        done, _ = await asyncio.wait([*others, front], return_when=asyncio.FIRST_COMPLETED)
        self.drain(Drain(0))  # whatever still waits gets an error
        await asyncio.wait([front])
        await self._close()
        for task in done:
            task.result()

    async def adjust(self, spec: Spec) -> None:
        """Takes a recipe that differs only in live knobs."""
        self.spec = self.spec.adjusted(spec)
        for keeper in self.keepers:
            keeper.set_policy(spec.recipe.lifecycle)

    def drain(self, order: Drain) -> None:
        """A later order can only hasten it."""
        self.is_draining = True
        self.listener.close()
        self.front.retire()
        self.front.tell(order)
        asyncio.get_running_loop().call_later((order.grace_s + _EXIT_WITHIN_S) * self.front.is_ready, self.front.kill)

    async def recover(self) -> None:
        """Returns once all its processes are ready."""
        while not all(keeper.is_ready for keeper in self.keepers):
            if self.is_draining:
                raise EngineError("the deployment has given up; `tune ps` says why")
            await asyncio.sleep(0.1)

    async def _all_ready(self) -> None:
        for keeper in self.keepers:
            await keeper.got_ready.wait()

    async def _close(self) -> None:
        self.listener.close()
        await asyncio.gather(*(keeper.close() for keeper in self.keepers))
        self.closed.set()

    def _keeper(self, role: str, spawn: Callable[[Listener], Kept]) -> Keeper:
        return Keeper(role, spawn, self.spec.recipe.lifecycle, self._log)


class OwnInstance(Instance):
    def __init__(self, spec: Spec, listener: socket.socket, socket_folder: str, log: Log, number: int) -> None:
        super().__init__(spec, listener, socket_folder, log)
        self._launch = Launch("", spec.wanted.model_folder, socket_folder, f"core-{number}", resumes=True)
        self._engine = self._keeper(ENGINE, self._spawn_engine)
        self.keepers = [self._engine, self._keeper(API_SERVER, self._spawn_server)]

    def warnings(self) -> list[str]:
        exposed = (
            f"Anyone who can reach port {self.port} on {self.spec.recipe.server.host} can use this server. "
            "Set TUNE_API_KEY to require a key."
        )
        notes = self._engine.info.notes if self._engine.info else ()
        return [*notes, *[exposed] * (self.is_exposed and not self.spec.api_key)]

    async def adjust(self, spec: Spec) -> None:
        if spec.recipe.scheduler != self.spec.recipe.scheduler:
            assert self._engine.info
            control = EngineControl(self._engine.info, self._launch.core_address, self._engine.check)
            await asyncio.to_thread(control.set_limits, spec.recipe.scheduler)
        await super().adjust(spec)
        self.front.tell(self._serving())

    def _spawn_engine(self, listener: Listener) -> Child:
        """A replacement gets exactly the first one's cache, so that every request that was admitted still fits."""
        if self._engine.info and not has_same_weights(self.spec.wanted):
            raise ConfigError(f"the files in {self.spec.wanted.model_folder} have changed; `tune up` loads them")
        info, self.ceilings = self._engine.info, self.spec.recipe.scheduler
        memory = info.cache_bytes if info else self.spec.wanted.cache_bytes
        config = EngineConfig.of(self.spec.recipe.engine, {"cache_memory": memory})
        return Child(
            ENGINE, replace(self._launch, config_json=config.model_dump_json()), listener, self.spec.surroundings
        )

    def _spawn_server(self, listener: Listener) -> Child:
        recipe = self.spec.recipe
        launch = replace(
            self._launch,
            config_json=recipe.engine.model_dump_json(),
            server_json=recipe.server.model_dump_json(),
            listener_fd=self.listener.fileno(),
            serving=self._serving(),
        )
        return Child(API_SERVER, launch, listener, self.spec.surroundings)

    def _serving(self) -> Serving:
        recipe = self.spec.recipe
        limits_s = {slo.metric: slo.limit_s for slo in sorted(recipe.slos, key=lambda slo: -slo.limit_s)}
        return Serving(recipe.scheduler.model_dump_json(), self.spec.api_key, limits_s, recipe.logs.requests)


class ExternalInstance(Instance):
    def __init__(self, spec: Spec, listener: socket.socket, socket_folder: str, log: Log) -> None:
        super().__init__(spec, listener, socket_folder, log)
        listener.close()  # the server binds the port itself
        self.keepers = [self._keeper("server", self._spawn)]

    def warnings(self) -> list[str]:
        host = self.spec.recipe.server.host
        unguarded = f"tune checks no API key for an external server. On {host}, only its own flags can require one."
        return [unguarded] * (self.is_exposed or bool(self.spec.api_key))

    async def start(self, progress: Callable[[str], None]) -> None:
        progress(f"Running {self.spec.recipe.command_line(self.port)}")
        await super().start(progress)

    def _spawn(self, listener: Listener) -> ExternalServer:
        recipe = self.spec.recipe
        assert recipe.external
        timeout_s = parse_duration_s(recipe.external.start_timeout)
        place = (self.spec.surroundings, self._socket_folder)
        return ExternalServer(recipe, self.url, self.port, timeout_s, listener, *place)
