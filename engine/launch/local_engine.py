"""Processes on this machine that nothing restarts: those of LLM, AsyncLLM and a temporary server."""

import functools
import queue
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.kv_transfer.embedded import EmbeddedStore
from tune.engine.runtime.children import Ended, Event, Listener, Running, make_socket_folder
from tune.engine.runtime.coordinator import Coordinator
from tune.engine.runtime.messages import Launch, Progress, Ready
from tune.engine.runtime.nodes import LocalLauncher, LocalNode, Origin
from tune.engine.runtime.replica import Replica


class LocalEngine:
    def __init__(self, config: EngineConfig, model_folder: Path | None) -> None:
        self._launcher = LocalLauncher(make_socket_folder())
        self.origin = Origin(config, None if model_folder is None else str(model_folder))
        self.wire = self._launcher.wire
        self.coordinator = Coordinator(self.wire, "roster")
        self._members: list[tuple[Running, threading.Event]] = []  # with whether it has ended
        self._events = queue.SimpleQueue[Event]()
        self._store: EmbeddedStore | None = None
        self._error: ConfigError | EngineError | None = None

    def start(self, role: str, launch: Launch) -> Running:
        return self.adopt(functools.partial(LocalNode(self.wire).start, role, launch, self.origin))

    def start_replicas(self) -> None:
        """A pool with a range stays at its least."""
        origin = replace(self.origin, config=self.start_store())
        for slot, role in list(origin.config.first_roles.items())[:: origin.config.parallel.in_lockstep]:
            self.adopt(functools.partial(Replica, origin, slot, role, self._launcher, self.coordinator))

    def start_store(self) -> EngineConfig:
        """Returns the config for engines."""
        if not (config := self.origin.config).needs_own_store:
            return config
        self._store = EmbeddedStore(self.wire)
        self.adopt(functools.partial(self._store.spawn, config, None))
        return config.with_store_at(self._store.url)

    def adopt(self, spawn: Callable[[Listener], Running]) -> Running:
        ended = threading.Event()
        self._members.append((member := spawn(functools.partial(self._hear, ended)), ended))
        return member

    def wait_until_ready(self, progress: Callable[[str], None]) -> None:
        starting, said = len(self._members), set[str]()
        while starting:
            match self._events.get():
                case Progress(text) if text not in said:
                    said.add(text)
                    progress(text)
                case Ready():
                    starting -= 1
                case Ended(error):
                    self._raise(error)

    def check(self) -> None:
        """Raises if a process has ended."""
        if self._error:
            self._raise(self._error)

    def stop(self) -> None:
        for member, _ in self._members:
            member.kill()
        while self._members:
            self._members.pop()[1].wait()
        self.coordinator.close()
        if self._store:
            self._store.close()
        shutil.rmtree(self.wire.folder, ignore_errors=True)

    def _hear(self, ended: threading.Event, event: Event) -> None:
        if isinstance(event, Ended):
            self._error = self._error or event.error
            ended.set()
        if isinstance(event, Progress | Ready | Ended):
            self._events.put(event)

    def _raise(self, error: ConfigError | EngineError) -> NoReturn:
        raise type(error)(str(error))
