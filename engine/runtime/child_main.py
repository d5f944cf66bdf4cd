"""A child process's side of its connection to its parent. Run as a module, it is that process.

When the parent is gone, however it went, the connection closes, and the child cleans up and exits.
"""

import contextlib
import ctypes
import gc
import importlib
import math
import os
import queue
import shutil
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import msgspec

from tune.engine.errors import ConfigError, EngineError, Failure
from tune.engine.runtime.messages import BEAT_S, Activity, Beat, Instruction, Launch, Progress, Ready, Report

_UNSENT_REQUESTS = 20_000  # a parent that does not read loses the oldest log entries
LONGEST_STEP_S = 600  # one that still computes after this long counts as frozen
_COMPUTING = 0.02  # of a core
_PR_SET_PDEATHSIG = 1


class Parent:
    def __init__(self, connection: Connection, launch: Launch) -> None:
        self.instructions = queue.SimpleQueue[Instruction]()
        self.activity: Activity | None = None  # goes with each beat
        self._connection, self._sending = connection, threading.Lock()
        self._requests = deque[dict[str, Any]](maxlen=_UNSENT_REQUESTS)
        self._turned_at, self._longest_turn_s = time.monotonic(), math.inf
        self._is_waiting = False
        threading.Thread(target=self._listen, args=(launch.wire.folder,), daemon=True).start()
        threading.Thread(target=self._beat_while_working, daemon=True).start()

    def progress(self, text: str) -> None:
        self.send(Progress(text))

    def ready(self, report: Ready, longest_turn_s: float = 0.0) -> None:
        """From now on the main loop must keep calling `turned`, or else compute, for at most `longest_turn_s`."""
        self._longest_turn_s = longest_turn_s
        self.turned()
        self.send(report)

    def turned(self) -> None:
        self._turned_at = time.monotonic()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Inside, doing nothing is no freeze."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def log_request(self, entry: dict[str, Any]) -> None:
        self._requests.append(entry)

    def beat(self) -> None:
        with self._sending:
            requests = [self._requests.popleft() for _ in range(len(self._requests))]
        self.send(Beat(self.activity, requests))

    def send(self, report: Report) -> None:
        with self._sending, contextlib.suppress(OSError):  # the parent is gone, and `_listen` is about to exit
            self._connection.send_bytes(msgspec.msgpack.encode(report))

    def _beat_while_working(self) -> None:
        while True:
            turned_at, cpu_s = self._turned_at, time.process_time()
            time.sleep(BEAT_S)
            is_computing = time.process_time() - cpu_s > _COMPUTING * BEAT_S
            is_in_time = time.monotonic() - turned_at < self._longest_turn_s
            if self._is_waiting or turned_at != self._turned_at or (is_computing and is_in_time):
                self.beat()

    def _listen(self, socket_folder: str) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self.instructions.put(msgspec.msgpack.decode(self._connection.recv_bytes(), type=Instruction))
        shutil.rmtree(socket_folder, ignore_errors=True)
        os._exit(1)


def import_quickly(module: str) -> ModuleType:
    gc.disable()
    imported = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    return imported


def calm_the_collector() -> None:
    """A full collection over torch's objects, or over every request's tokens, would stall a step."""
    gc.freeze()
    gc.set_threshold(50_000)  # more objects than a step makes and drops


def _wake_when_orphaned() -> None:
    """A stopped process cannot see its connection close. Linux also sends the signal when only the thread that
    started this process ends, so it has to be one that does no harm."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def _run_child(module: str, connection: Connection) -> None:
    _wake_when_orphaned()
    try:
        launch = msgspec.msgpack.decode(connection.recv_bytes(), type=Launch)
    except EOFError:
        return  # the parent was interrupted while it started this process
    parent = Parent(connection, launch)
    try:
        import_quickly(module).main(launch, parent)
    except (ConfigError, EngineError) as error:
        parent.send(Failure.of(error))
        sys.exit(1)


if __name__ == "__main__":
    _run_child(sys.argv[1], Connection(int(sys.argv[2])))
