"""A core and its workers, which start and end together. So do all the replicas that share experts."""

import contextlib
import functools
import math
import os
import queue
import threading
import time
from typing import NamedTuple

from msgspec.structs import replace

from tune.engine.config.pools import Role
from tune.engine.errors import ConfigError, EngineError
from tune.engine.protocol import EngineInfo, EngineLoad, ReplicaInfo
from tune.engine.runtime.children import (
    ENGINE,
    FREEZE_TIMEOUT_S,
    WORKER,
    Ended,
    Event,
    Listener,
    Printed,
    ProcessId,
    Running,
)
from tune.engine.runtime.coordinator import Coordinator
from tune.engine.runtime.messages import Drain, Instruction, Launch, Loaded, Meet, Progress, Ready
from tune.engine.runtime.nodes import Launcher, Origin, Placement

_CORE = -1  # in place of a worker's rank
_QUIET_S = 0.5  # by then the frontends have heard of a drain, and the core has told of what they sent before


class _Part(NamedTuple):
    slot: int
    rank: int


class Replica:
    """It is in the coordinator's roster while it is ready. A single worker lives in the core's own process.

    `listener` hears of it as of one process, on another thread. It also fills the slots in lockstep with its own.
    """

    def __init__(
        self, origin: Origin, slot: int, role: Role, launcher: Launcher, coordinator: Coordinator, listener: Listener
    ) -> None:
        self._origin, self._role, self._launcher = origin, role, launcher
        self._coordinator, self._listener = coordinator, listener
        self._slots, self._freeze_timeout_s = (
            range(slot, slot + origin.config.parallel.in_lockstep),
            float(FREEZE_TIMEOUT_S),
        )
        self._names = {slot: f"core-{os.urandom(4).hex()}" for slot in self._slots}
        self._parts: dict[_Part, Running] = {}
        self._members: dict[int, ReplicaInfo] = {}
        self._events = queue.SimpleQueue[tuple[_Part | None, Event]]()  # None is the owner
        self._killed = threading.Event()
        self._loads, self._deadline, self._quiet_at = dict[int, EngineLoad](), math.inf, math.inf
        threading.Thread(target=self._run, name="replica", daemon=True).start()

    @property
    def processes(self) -> list[ProcessId]:
        return [
            each._replace(replica=self._slots.index(part.slot))
            for part, running in list(self._parts.items())
            for each in running.processes
        ]

    @property
    def freeze_timeout_s(self) -> float:
        return self._freeze_timeout_s

    @freeze_timeout_s.setter
    def freeze_timeout_s(self, timeout_s: float) -> None:
        self._freeze_timeout_s = timeout_s
        for part in list(self._parts.values()):
            part.freeze_timeout_s = timeout_s

    def tell(self, message: Instruction) -> None:
        if isinstance(message, Drain):
            self._events.put((None, message))

    def kill(self) -> None:
        self._killed.set()
        self._events.put((None, Ended(EngineError("the engine was stopped"))))

    def _run(self) -> None:
        error: ConfigError | EngineError = EngineError("the engine could not be run")
        try:
            with contextlib.ExitStack() as held:
                placements = {
                    slot: held.enter_context(
                        self._launcher.place(self._origin.config, slot, self._progress, self._killed)
                    )
                    for slot in self._slots
                }
                try:
                    for slot, placement in placements.items():
                        self._start(slot, placement)
                    error = self._follow()
                finally:
                    self._stop()
        except (ConfigError, EngineError) as failure:
            error = failure
        except OSError as failure:
            error = EngineError(f"the engine cannot start: {failure}")
        finally:
            self._listener(Ended(error))

    def _start(self, slot: int, placement: Placement) -> None:
        config = self._origin.config.of_slot(slot)
        for rank in [_CORE, *range(len(placement) * config.parallel.has_worker_processes)]:
            (node, seat), part = placement[max(rank, 0)], _Part(slot, rank)
            launch = Launch(config.model_dump_json(), self._names[slot], max(rank, 0), seat, self._slots.index(slot))
            hear = functools.partial(self._hear, part)
            self._parts[part] = node.start(ENGINE if rank == _CORE else WORKER, launch, self._origin, hear)
            self._parts[part].freeze_timeout_s = self._freeze_timeout_s

    def _hear(self, part: _Part, event: Event) -> None:
        if isinstance(event, Printed):  # also what comes after the end
            self._listener(event if part.rank == _CORE else Printed(f"{self._name_of(part)}: {event.line}"))
        else:
            self._events.put((part, event))

    def _follow(self) -> ConfigError | EngineError:
        """Returns why it has to end."""
        while (left_s := self._ends_at() - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                part, event = self._events.get(timeout=min(left_s, threading.TIMEOUT_MAX))
                if isinstance(event, Ended):
                    if part:
                        del self._parts[part]
                    return self._blamed(part, event.error)
                if isinstance(event, Drain):  # from the owner, or from a node that is leaving
                    self._drain(event.grace_s)
                elif part:
                    self._take(part, event)
        return EngineError("the engine was drained")

    def _take(self, part: _Part, event: Event) -> None:
        match event:
            case Progress() if part.rank in (_CORE, 0) and part.slot == self._slots[0]:
                self._listener(event)
            case Meet(is_for_cores=is_for_cores):
                for (slot, rank), running in self._parts.items():
                    if rank == _CORE if is_for_cores else rank != _CORE and slot == part.slot:
                        running.tell(event)
            case Ready(EngineInfo() as info, (address,)) if part.rank == _CORE:
                self._members[part.slot] = ReplicaInfo(
                    self._names[part.slot], part.slot, address, info, role=self._role
                )
                if len(self._members) == len(self._slots):
                    for member in self._members.values():
                        self._coordinator.add(replace(member, is_draining=self._is_draining))
                    self._listener(Ready(info, tuple(member.address for member in self._members.values())))
            case Loaded(load, serial):
                self._loads[part.slot], self._quiet_at = load, time.monotonic() + _QUIET_S
                self._coordinator.report(self._names[part.slot], load, serial)

    def _drain(self, grace_s: float) -> None:
        for name in self._names.values():
            self._coordinator.drain(name)
        self._deadline = min(self._deadline, time.monotonic() + grace_s)
        self._quiet_at = time.monotonic() + _QUIET_S

    @property
    def _is_draining(self) -> bool:
        return self._deadline < math.inf

    def _ends_at(self) -> float:
        is_busy = any(load.running or load.waiting or load.transfers for load in self._loads.values())
        return min(self._deadline, self._quiet_at) if self._is_draining and not is_busy else self._deadline

    def _name_of(self, worker: _Part) -> str:
        return f"worker {worker.rank}" + f" of replica {worker.slot}" * (len(self._slots) > 1)

    def _blamed(self, part: _Part | None, error: ConfigError | EngineError) -> ConfigError | EngineError:
        if not part or part.rank == _CORE or not str(error).startswith("the worker "):
            return error
        return type(error)(f"{self._name_of(part)} {str(error).removeprefix('the worker ')}")

    def _stop(self) -> None:
        for name in self._names.values():
            self._coordinator.remove(name)
        for running in self._parts.values():
            running.kill()
        while self._parts:
            part, event = self._events.get()
            if part and isinstance(event, Ended):
                del self._parts[part]
        for name in self._names.values():
            self._launcher.wire.remove(name)

    def _progress(self, text: str) -> None:
        self._listener(Progress(text))
