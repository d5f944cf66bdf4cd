"""A core and its workers, which start and end together."""

import contextlib
import functools
import math
import os
import queue
import threading
import time

from tune.engine.children import ENGINE, FREEZE_TIMEOUT_S, WORKER, Ended, Event, Listener, Printed, ProcessId, Running
from tune.engine.coordinator import Coordinator
from tune.engine.errors import ConfigError, EngineError
from tune.engine.lifeline import Drain, Instruction, Launch, Loaded, Meet, Progress, Ready
from tune.engine.nodes import Launcher, Origin, Placement
from tune.engine.pools import Role
from tune.engine.protocol import EngineInfo, Load, Member

_CORE = -1  # in place of a worker's rank
_QUIET_S = 0.5  # by then the frontends have heard of a drain, and the core has told of what they sent before


class Replica:
    """It is in the coordinator's roster while it is ready. A single worker lives in the core's own process.

    `listener` hears of it as of one process, on another thread.
    """

    def __init__(
        self, origin: Origin, slot: int, role: Role, launcher: Launcher, coordinator: Coordinator, listener: Listener
    ) -> None:
        self._origin, self._slot, self._role, self._launcher = origin, slot, role, launcher
        self._coordinator, self._listener = coordinator, listener
        self._name, self._freeze_timeout_s = f"core-{os.urandom(4).hex()}", float(FREEZE_TIMEOUT_S)
        self._parts: dict[int, Running] = {}
        self._events = queue.SimpleQueue[tuple[int | None, Event]]()  # None is the owner
        self._killed = threading.Event()
        self._load, self._deadline, self._quiet_at = Load(), math.inf, math.inf
        threading.Thread(target=self._run, name="replica", daemon=True).start()

    @property
    def processes(self) -> list[ProcessId]:
        return [process for part in list(self._parts.values()) for process in part.processes]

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
            with self._launcher.place(self._origin.config, self._slot, self._progress, self._killed) as placement:
                try:
                    self._start(placement)
                    error = self._follow()
                finally:
                    self._stop()
        except (ConfigError, EngineError) as failure:
            error = failure
        except OSError as failure:
            error = EngineError(f"the engine cannot start: {failure}")
        finally:
            self._listener(Ended(error))

    def _start(self, placement: Placement) -> None:
        config_json = self._origin.config.of_slot(self._slot).model_dump_json()
        for rank in [_CORE, *range(len(placement) if len(placement) > 1 else 0)]:
            node, seat = placement[max(rank, 0)]
            launch, hear = Launch(config_json, self._name, max(rank, 0), seat), functools.partial(self._hear, rank)
            self._parts[rank] = node.start(ENGINE if rank == _CORE else WORKER, launch, self._origin, hear)
            self._parts[rank].freeze_timeout_s = self._freeze_timeout_s

    def _hear(self, rank: int, event: Event) -> None:
        if isinstance(event, Printed):  # also what comes after the end
            self._listener(event if rank == _CORE else Printed(f"worker {rank}: {event.line}"))
        else:
            self._events.put((rank, event))

    def _follow(self) -> ConfigError | EngineError:
        """Returns why it has to end."""
        while (left_s := self._ends_at() - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                rank, event = self._events.get(timeout=min(left_s, threading.TIMEOUT_MAX))
                if isinstance(event, Ended):
                    if rank is not None:
                        del self._parts[rank]
                    return self._blamed(rank, event.error)
                self._take(rank, event)
        return EngineError("the engine was drained")

    def _take(self, rank: int | None, event: Event) -> None:
        match event:
            case Progress() if rank in (_CORE, 0):
                self._listener(event)
            case Meet():
                for worker in self._parts.keys() - {_CORE}:
                    self._parts[worker].tell(event)
            case Ready(EngineInfo() as info, address) if rank == _CORE:
                self._coordinator.add(
                    Member(self._name, self._slot, address, info, Load(), 0, self._is_draining, self._role)
                )
                self._listener(event)
            case Loaded(load, serial):
                self._load, self._quiet_at = load, time.monotonic() + _QUIET_S
                self._coordinator.report(self._name, load, serial)
            case Drain(grace_s):
                self._coordinator.drain(self._name)
                self._deadline = min(self._deadline, time.monotonic() + grace_s)
                self._quiet_at = time.monotonic() + _QUIET_S

    @property
    def _is_draining(self) -> bool:
        return self._deadline < math.inf

    def _ends_at(self) -> float:
        is_done = self._is_draining and not (self._load.running or self._load.waiting or self._load.transfers)
        return min(self._deadline, self._quiet_at) if is_done else self._deadline

    def _blamed(self, rank: int | None, error: ConfigError | EngineError) -> ConfigError | EngineError:
        is_its_own = rank not in (None, _CORE) and str(error).startswith("the worker ")
        return type(error)(f"worker {rank} {str(error).removeprefix('the worker ')}") if is_its_own else error

    def _stop(self) -> None:
        self._coordinator.remove(self._name)
        for part in self._parts.values():
            part.kill()
        while self._parts:
            rank, event = self._events.get()
            if rank is not None and isinstance(event, Ended):
                del self._parts[rank]
        self._launcher.wire.remove(self._name)

    def _progress(self, text: str) -> None:
        self._listener(Progress(text))
