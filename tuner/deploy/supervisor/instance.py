"""An instance: the servers that clients reach, with the replicas behind them.

A deployment has one, and during an update two or more.
"""

import asyncio
import functools
import socket
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any

from tune.engine.config.schema import CEILINGS, SchedulerConfig
from tune.engine.errors import EngineError
from tune.engine.models.lora import lora_files
from tune.engine.protocol import EngineInfo, Role
from tune.engine.runtime.children import API_SERVER, EventHandler, ProcessHandle
from tune.engine.runtime.messages import Drain
from tune.tuner.deploy.external.server import EXTERNAL_SERVER
from tune.tuner.deploy.plan.revision import Revision
from tune.tuner.deploy.processes.wiring import Wiring
from tune.tuner.deploy.registry.control import PoolStatus, ProcessStatus
from tune.tuner.deploy.registry.listener import is_exposed, port_of, url_of
from tune.tuner.deploy.registry.log import Log
from tune.tuner.deploy.supervisor.fleet import Fleet
from tune.tuner.deploy.supervisor.restarting import ReportProgress, RestartingProcess, start_together
from tune.tuner.deploy.supervisor.supervised_replica import SharedServices

_EXIT_TIMEOUT_S = 3.0  # a server that still runs this long after its grace period is killed


class Instance(ABC):
    """The processes that serve one revision at one address. It owns its descriptor of the listening socket.

    Its life is `start`, then `serve` until a `drain` has finished. By default it has servers and nothing behind them.
    """

    def __init__(self, revision: Revision, listener: socket.socket, servers: list[RestartingProcess]) -> None:
        self.revision = revision
        self.listener = listener
        self.servers = servers  # the processes that accept connections
        self.url = url_of(listener, revision.recipe.server)
        self.port = port_of(listener)
        self.is_draining = False
        self.closed = asyncio.Event()
        self._is_exposed = is_exposed(listener)

    @property
    def ceilings(self) -> SchedulerConfig:
        """The highest scheduler limits that it can take in place."""
        return self.revision.recipe.scheduler

    @property
    def info(self) -> EngineInfo | None:
        return None

    @property
    def restarts(self) -> int:
        return sum(server.restarts for server in self.servers)

    @property
    def pools(self) -> list[PoolStatus]:
        """The status of each pool, the decode pool first."""
        return [PoolStatus(role="decode", min=1, max=1, replicas=1, ready_replicas=int(self._are_servers_ready))]

    @property
    def can_serve(self) -> bool:
        return self.pools[0].ready_replicas > 0 and self._are_servers_ready

    @property
    def processes(self) -> list[ProcessStatus]:
        return [each for server in self.servers for each in server.statuses(is_draining=self.is_draining)]

    @abstractmethod
    def warnings(self) -> list[str]:
        """Returns what the user should be told once it has started or changed."""

    async def start(self, progress: ReportProgress) -> None:
        """Returns once it is ready. A start that fails or is cancelled is not retried, and leaves nothing running."""
        try:
            await start_together(self._starts(progress))
        except BaseException:
            await self.close()
            raise

    async def serve(self) -> None:
        """Restarts its processes as they end. Returns once it has drained, and raises if it gives up."""
        server_tasks = [asyncio.create_task(server.keep_running()) for server in self.servers]
        endings: list[asyncio.Future[Any]] = [asyncio.gather(*server_tasks), *self._other_failures()]
        done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        self.drain(Drain(grace_s=0))  # whatever still waits gets an error
        await asyncio.wait(server_tasks)
        await self.close()
        for ending in done:
            ending.result()

    async def wait_until_serving(self) -> None:
        """Waits for restarts that are under way."""
        while not self.can_serve:
            if self.is_draining:
                raise EngineError("the deployment has given up; `tune ps` says why")
            await asyncio.sleep(0.1)

    async def update_in_place(self, revision: Revision) -> None:
        """Takes a revision that differs only in live knobs."""
        self.revision = self.revision.updated_in_place(revision)
        for server in self.servers:
            server.set_policy(revision.recipe.lifecycle)

    def drain(self, order: Drain) -> None:
        """Stops accepting connections, and has the servers finish their requests. A later order can only hasten it."""
        self.is_draining = True
        self.listener.close()
        for server in self.servers:
            server.retire()
            server.tell(order)
            kill_after_s = order.grace_s + _EXIT_TIMEOUT_S if server.is_ready else 0
            asyncio.get_running_loop().call_later(kill_after_s, server.kill)

    async def close(self) -> None:
        """Kills all its processes, and waits until they have ended."""
        self.listener.close()
        await self._close_processes()
        self.closed.set()

    @property
    def _are_servers_ready(self) -> bool:
        return all(server.is_ready for server in self.servers)

    def _starts(self, progress: ReportProgress) -> list[Coroutine[None, None, None]]:
        return [server.start(progress) for server in self.servers]

    def _other_failures(self) -> list[asyncio.Future[None]]:
        return []

    async def _close_processes(self) -> None:
        await asyncio.gather(*(server.close() for server in self.servers))


class EngineInstance(Instance):
    """An instance of tune's own API servers, with a fleet of replicas. `number` is unique in the deployment."""

    def __init__(
        self,
        revision: Revision,
        listener: socket.socket,
        services: SharedServices,
        *,
        number: int,
        inherited_sizes: Mapping[Role, int],
    ) -> None:
        count = revision.recipe.server.api_servers
        servers = [
            RestartingProcess(
                f"{API_SERVER} {rank}" if count > 1 else API_SERVER,
                functools.partial(self._spawn_api_server, rank),
                revision.recipe.lifecycle,
                services.log,
            )
            for rank in range(count)
        ]
        super().__init__(revision, listener, servers)
        # A fleet removes its sockets by prefix. The dot keeps fleet 1 from removing those of fleet 10.
        self.fleet = Fleet(f"fleet-{number}.", services, inherited_sizes)
        self._wire = services.launcher.wire

    @property
    def ceilings(self) -> SchedulerConfig:
        each = [replica.ceilings for replica in self.fleet.active.values()] or [self.revision.recipe.scheduler]
        names = (knob.removeprefix("scheduler.") for knob in CEILINGS)
        return each[0].model_copy(update={name: min(getattr(limits, name) for limits in each) for name in names})

    @property
    def info(self) -> EngineInfo | None:
        return self.fleet.info

    @property
    def restarts(self) -> int:
        return super().restarts + self.fleet.restarts

    @property
    def pools(self) -> list[PoolStatus]:
        return [self.fleet.status_of(pool) for pool in self.revision.recipe.pools]

    @property
    def processes(self) -> list[ProcessStatus]:
        found = []
        for replica in self.fleet.replicas:
            is_draining = self.is_draining or replica.is_draining
            found += replica.process.statuses(is_draining=is_draining, slot=replica.slot, pool=replica.role)
        return found + super().processes

    def warnings(self) -> list[str]:
        recipe = self.revision.recipe
        desired = self.revision.desired
        model_folder = Path(desired.model_folder) if desired.model_folder else None
        warnings = list(self.info.notes) if self.info else []
        warnings += lora_files.notes_on(desired.adapters, recipe.model.name, model_folder)
        if self._is_exposed and not self.revision.api_key:
            warnings.append(
                f"Anyone who can reach port {self.port} on {recipe.server.host} can use this server. "
                "Set TUNE_API_KEY to require a key."
            )
        return warnings

    async def update_in_place(self, revision: Revision) -> None:
        await asyncio.gather(*(replica.update_in_place(revision) for replica in self.fleet.active.values()))
        await super().update_in_place(revision)
        for server in self.servers:
            server.tell(Wiring.of(self.revision).api_server_settings())

    async def replace_replicas(self, revision: Revision, progress: ReportProgress, *, retry: bool) -> None:
        """Takes a revision that needs other replicas, but no other API servers."""
        await self.fleet.reconcile(revision, progress, retry=retry)
        self.revision = revision
        await self.update_in_place(revision)

    def _starts(self, progress: ReportProgress) -> list[Coroutine[None, None, None]]:
        if self.fleet.active:  # a rolling update has given it the first replicas, and will add the others
            return super()._starts(progress)
        return [self.fleet.fill(self.revision, progress), *super()._starts(progress)]

    def _other_failures(self) -> list[asyncio.Future[None]]:
        return [self.fleet.failure]

    async def _close_processes(self) -> None:
        await super()._close_processes()
        await self.fleet.close()

    def _spawn_api_server(self, rank: int, on_event: EventHandler) -> ProcessHandle:
        self.revision.require_same_files("model.name", "model.chat_template")
        return Wiring.of(self.revision).spawn_api_server(
            on_event, rank=rank, listener=self.listener, wire=self._wire, coordinator_name=self.fleet.coordinator.name
        )


class ExternalInstance(Instance):
    """An instance of a server that is not tune's own."""

    def __init__(self, revision: Revision, listener: socket.socket, socket_folder: str, log: Log) -> None:
        server = RestartingProcess(EXTERNAL_SERVER, self._spawn, revision.recipe.lifecycle, log)
        super().__init__(revision, listener, [server])
        self._socket_folder = socket_folder
        listener.close()  # it has only found the port, which the server binds itself

    def warnings(self) -> list[str]:
        if not self._is_exposed and not self.revision.api_key:
            return []
        host = self.revision.recipe.server.host
        return [f"tune checks no API key for an external server. On {host}, only its own flags can require one."]

    async def start(self, progress: ReportProgress) -> None:
        progress(f"Running {self.revision.recipe.command_line(self.port)}")
        await super().start(progress)

    def _spawn(self, on_event: EventHandler) -> ProcessHandle:
        return Wiring.of(self.revision).spawn_external_server(
            on_event, url=self.url, port=self.port, socket_folder=self._socket_folder
        )
