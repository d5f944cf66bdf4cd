"""The servers that clients reach, with what is behind them. During an update, a deployment may have two instances."""

import asyncio
import functools
import itertools
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.pools import Pool, Role
from tune.engine.config.schema import CEILINGS, SchedulerConfig
from tune.engine.errors import EngineError
from tune.engine.models.lora import lora_files
from tune.engine.protocol import EngineInfo, TransferFault
from tune.engine.runtime.children import API_SERVER, Child, Listener
from tune.engine.runtime.messages import Drain, Serving
from tune.engine.runtime.nodes import Origin
from tune.engine.server.launch import start_api_server
from tune.tuner.deploy.external.server import ExternalServer
from tune.tuner.deploy.plan.changes import Spec
from tune.tuner.deploy.registry.control import PoolStatus, Process
from tune.tuner.deploy.registry.listener import is_exposed, port_of, url_of
from tune.tuner.deploy.registry.log import Log
from tune.tuner.deploy.supervisor.fleet import Fleet, Grounds, Say, said_once
from tune.tuner.deploy.supervisor.restarting import RestartingProcess, start_together

_EXIT_WITHIN_S = 3.0  # of the end of a grace period


class Instance(ABC):
    """Owns its descriptor of the listening socket. `fronts` keep the processes that accept on it."""

    fronts: list[RestartingProcess]

    def __init__(self, spec: Spec, listener: socket.socket) -> None:
        self.spec, self.listener, self.is_draining = spec, listener, False
        self.url, self.port = url_of(listener, spec.recipe.server), port_of(listener)
        self.is_exposed, self.closed = is_exposed(listener), asyncio.Event()

    @property
    def ceilings(self) -> SchedulerConfig:
        return self.spec.recipe.scheduler

    @property
    def info(self) -> EngineInfo | None:
        return None

    @property
    def restarts(self) -> int:
        return sum(keeper.restarts for keeper in self.fronts)

    @property
    def pools(self) -> list[PoolStatus]:
        """The decode pool comes first."""
        return [PoolStatus("decode", 1, 1, 1, int(all(keeper.is_ready for keeper in self.fronts)))]

    @property
    def can_serve(self) -> bool:
        return self.pools[0].ready_replicas > 0 and all(keeper.is_ready for keeper in self.fronts)

    @property
    def processes(self) -> list[Process]:
        return [each for keeper in self.fronts for each in processes_of(keeper, self.is_draining)]

    @abstractmethod
    def warnings(self) -> list[str]: ...

    async def start(self, progress: Say) -> None:
        """A first start that fails is not tried again. It leaves nothing running then, nor if it is cancelled."""
        try:
            await start_together([self._start_behind(progress), *(keeper.start(progress) for keeper in self.fronts)])
        except BaseException:
            await self.close()
            raise

    async def serve(self) -> None:
        """Returns once it has drained, and raises if it gives up."""
        fronts = [asyncio.create_task(keeper.keep()) for keeper in self.fronts]
        ends: list[asyncio.Future[Any]] = [asyncio.gather(*fronts), *self._failures()]
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        self.drain(Drain(0))  # whatever still waits gets an error
        await asyncio.wait(fronts)
        await self.close()
        for end in done:
            end.result()

    async def adjust(self, spec: Spec) -> None:
        """Takes a recipe that differs only in live knobs."""
        self.spec = self.spec.adjusted(spec)
        for keeper in self.fronts:
            keeper.set_policy(spec.recipe.lifecycle)

    def drain(self, order: Drain) -> None:
        """A later order can only hasten it."""
        self.is_draining = True
        self.listener.close()
        for front in self.fronts:
            front.retire()
            front.tell(order)
            asyncio.get_running_loop().call_later((order.grace_s + _EXIT_WITHIN_S) * front.is_ready, front.kill)

    async def recover(self) -> None:
        while not self.can_serve:
            if self.is_draining:
                raise EngineError("the deployment has given up; `tune ps` says why")
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        self.listener.close()
        await asyncio.gather(*(keeper.close() for keeper in self.fronts))
        await self._close_behind()
        self.closed.set()

    async def _start_behind(self, progress: Say) -> None:
        return

    async def _close_behind(self) -> None:
        return

    def _failures(self) -> list[asyncio.Future[None]]:
        return []


def processes_of(
    keeper: RestartingProcess, is_draining: bool, replica: int | None = None, pool: Role | None = None
) -> list[Process]:
    found = keeper.process.processes if keeper.process else []
    return [
        Process(each.role, each.pid, is_draining, None if replica is None else replica + each.replica, each.host, pool)
        for each in found
    ]


class OwnInstance(Instance):
    def __init__(
        self, spec: Spec, listener: socket.socket, grounds: Grounds, number: int, sizes: Mapping[Role, int]
    ) -> None:
        super().__init__(spec, listener)
        self.fleet, self._wire = Fleet(f"roster-{number}.", grounds, sizes), grounds.launcher.wire
        count, policy, log = spec.recipe.server.api_servers, spec.recipe.lifecycle, grounds.log
        self.fronts = [
            RestartingProcess(
                API_SERVER + f" {rank}" * (count > 1), functools.partial(self._spawn_server, rank), policy, log
            )
            for rank in range(count)
        ]

    @property
    def ceilings(self) -> SchedulerConfig:
        started = [replica.ceilings for replica in self.fleet.slots.values()] or [self.spec.recipe.scheduler]
        names = (knob.removeprefix("scheduler.") for knob in CEILINGS)
        return started[0].model_copy(update={name: min(getattr(each, name) for each in started) for name in names})

    @property
    def info(self) -> EngineInfo | None:
        """That of the decode replica with the smallest cache, but with the notes and the GPUs of all."""
        if not (each := [info for replica in self.fleet.slots.values() if (info := replica.keeper.info)]):
            return None
        notes = tuple(dict.fromkeys(note for info in each for note in info.notes))
        gpus = tuple(index for info in each for index in info.gpu_indices)
        decoding = [info for slot in self.fleet.slots_of("decode") if (info := self.fleet.slots[slot].keeper.info)]
        return replace(min(decoding or each, key=lambda info: info.num_blocks), notes=notes, gpu_indices=gpus)

    @property
    def restarts(self) -> int:
        return super().restarts + self.fleet.restarts

    @property
    def pools(self) -> list[PoolStatus]:
        return list(map(self._status_of, self.spec.recipe.pools))

    @property
    def processes(self) -> list[Process]:
        found = (
            processes_of(each.keeper, self.is_draining or each.is_draining, each.slot, each.role)
            for each in self.fleet.everyone
        )
        return [*itertools.chain.from_iterable(found), *super().processes]

    def warnings(self) -> list[str]:
        exposed = (
            f"Anyone who can reach port {self.port} on {self.spec.recipe.server.host} can use this server. "
            "Set TUNE_API_KEY to require a key."
        )
        wanted = self.spec.wanted
        folder = Path(wanted.model_folder) if wanted.model_folder else None
        notes = list(self.info.notes if self.info else ())
        notes += lora_files.notes_on(wanted.adapters, self.spec.recipe.model.name, folder)
        return [*notes, exposed] if self.is_exposed and not self.spec.api_key else notes

    async def adjust(self, spec: Spec) -> None:
        await asyncio.gather(*(replica.adjust(spec) for replica in self.fleet.slots.values()))
        await super().adjust(spec)
        for front in self.fronts:
            front.tell(self._serving())

    async def roll(self, spec: Spec, say: Say, insists: bool) -> None:
        """Takes a recipe that needs other replicas, but no other API servers."""
        await self.fleet.reconcile(spec, say, insists)
        self.spec = spec
        await self.adjust(spec)

    async def _start_behind(self, progress: Say) -> None:
        if not self.fleet.slots:  # or else it takes over from another instance, a replica at a time
            await self.fleet.fill(self.spec, said_once(progress))

    async def _close_behind(self) -> None:
        await self.fleet.close()

    def _failures(self) -> list[asyncio.Future[None]]:
        return [self.fleet.failure]

    def _status_of(self, pool: Pool) -> PoolStatus:
        loads = [each.load for each in self.fleet.coordinator.members if each.role == pool.role]
        figures = ("running", "waiting", "transfers", "loaded_tokens", "saved_tokens")
        sums = [sum(getattr(load, name) for load in loads) for name in figures]
        failed = sum(getattr(load, fault) for load in loads for fault in get_args(TransferFault))
        sizes = (max(len(self.fleet.slots_of(pool.role)), pool.min), self.fleet.num_ready(pool.role))
        return PoolStatus(pool.role, pool.min, pool.max, *sizes, *[*sums, failed])

    def _spawn_server(self, rank: int, listener: Listener) -> Child:
        self.spec.require_same_files("model.name", "model.chat_template")
        recipe, roster_name = self.spec.recipe, self.fleet.coordinator.name
        origin = Origin(recipe.engine, self.spec.wanted.model_folder, self.spec.surroundings)
        return start_api_server(
            origin, self._wire, roster_name, recipe.server, self.listener, self._serving(), rank, listener
        )

    def _serving(self) -> Serving:
        recipe = self.spec.recipe
        limits_s = {slo.metric: slo.limit_s for slo in sorted(recipe.slos, key=lambda slo: -slo.limit_s)}
        return Serving(
            recipe.engine.model_dump_json(),
            self.spec.api_key,
            limits_s,
            recipe.logs.requests,
            self.spec.wanted.adapters,
        )


class ExternalInstance(Instance):
    def __init__(self, spec: Spec, listener: socket.socket, socket_folder: str, log: Log) -> None:
        super().__init__(spec, listener)
        listener.close()  # the server binds the port itself
        self.fronts, self._socket_folder = (
            [RestartingProcess("server", self._spawn, spec.recipe.lifecycle, log)],
            socket_folder,
        )

    def warnings(self) -> list[str]:
        host = self.spec.recipe.server.host
        unguarded = f"tune checks no API key for an external server. On {host}, only its own flags can require one."
        return [unguarded] * (self.is_exposed or bool(self.spec.api_key))

    async def start(self, progress: Say) -> None:
        progress(f"Running {self.spec.recipe.command_line(self.port)}")
        await super().start(progress)

    def _spawn(self, listener: Listener) -> ExternalServer:
        recipe = self.spec.recipe
        assert recipe.external
        timeout_s = parse_duration_s(recipe.external.start_timeout)
        place = (self.spec.surroundings, self._socket_folder)
        return ExternalServer(recipe, self.url, self.port, timeout_s, listener, *place)
