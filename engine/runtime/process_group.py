"""Processes that start and stop together, and that nothing restarts."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import NoReturn

from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.children import ChildEvent, Ended, ProcessHandle, Spawn
from tune.engine.runtime.messages import Progress, Ready


class ProcessGroup:
    """The owner of some processes. The end of any one is a failure of the group, which `check` raises."""

    def __init__(self) -> None:
        self._members: list[tuple[ProcessHandle, threading.Event]] = []  # each with whether it has ended
        self._events = queue.SimpleQueue[Progress | Ready | Ended]()
        self._first_error: ConfigError | EngineError | None = None

    def add(self, spawn: Spawn) -> ProcessHandle:
        """Starts a process, and does not wait for it."""
        ended = threading.Event()
        process = spawn(functools.partial(self._handle, ended))
        self._members.append((process, ended))
        return process

    def wait_until_ready(self, progress: Callable[[str], None]) -> None:
        """Raises if one ends first. `progress` gets each line once, however many processes report it."""
        num_starting = len(self._members)
        reported = set[str]()
        while num_starting:
            match self._events.get():
                case Progress(text) if text not in reported:
                    reported.add(text)
                    progress(text)
                case Ready():
                    num_starting -= 1
                case Ended(error):
                    _raise_copy(error)

    def check(self) -> None:
        """Raises if a process has ended."""
        if self._first_error:
            _raise_copy(self._first_error)

    def stop(self) -> None:
        """Kills all, and waits until they have ended."""
        for process, _ in self._members:
            process.kill()
        while self._members:
            _, ended = self._members.pop()
            ended.wait()

    def _handle(self, ended: threading.Event, event: ChildEvent) -> None:
        if isinstance(event, Ended):
            self._first_error = self._first_error or event.error
            ended.set()
        if isinstance(event, Progress | Ready | Ended):
            self._events.put(event)


def _raise_copy(error: ConfigError | EngineError) -> NoReturn:
    """Raises a copy, since the stored error would gather tracebacks, which keep their frames' objects alive."""
    raise type(error)(str(error))
