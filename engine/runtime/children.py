"""Starts child processes, hears what they report, and kills those that freeze."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from typing import IO, NamedTuple, Protocol

import msgspec

from tune.engine.errors import ConfigError, EngineError, Failure
from tune.engine.runtime.messages import BEAT_S, Beat, Drain, Instruction, Launch, Loaded, Meet, Progress, Ready, Report

ENGINE, WORKER, API_SERVER, KV_STORE = "engine", "worker", "API server", "KV store"
API_KEY_VARIABLE, SECRET_VARIABLE = SECRETS = "TUNE_API_KEY", "TUNE_CLUSTER_SECRET"
FREEZE_TIMEOUT_S = 15

_MODULES = {
    ENGINE: "tune.engine.launch.core_process",
    WORKER: "tune.engine.launch.worker_process",
    API_SERVER: "tune.engine.server.process",
    KV_STORE: "tune.engine.kv_transfer.server",
}
_SLOWER_START = 20  # loading a library from a cold disk holds up all of a child's threads
_LINES_KEPT, _MAX_LINE_BYTES = 8, 2000


class ProcessId(NamedTuple):
    role: str
    pid: int
    host: str | None = None  # if it is not this machine
    replica: int = 0  # among those in lockstep


@dataclass(frozen=True)
class Printed:
    line: str


@dataclass(frozen=True)
class Ended:
    """A process's last event."""

    error: ConfigError | EngineError


Event = Progress | Meet | Ready | Loaded | Beat | Drain | Printed | Ended  # Drain: its machine is about to leave
Listener = Callable[[Event], None]


class Running(Protocol):
    """One process or several, here or on another machine. Its listener hears Ended exactly once."""

    freeze_timeout_s: float

    @property
    def processes(self) -> list[ProcessId]: ...

    def tell(self, message: Instruction) -> None: ...
    def kill(self) -> None: ...


class Output:
    """Follows what a process prints, and keeps the end of it for an error message."""

    def __init__(self, stream: IO[bytes], listener: Listener) -> None:
        self._tail = deque[str](maxlen=_LINES_KEPT)
        self._reader = threading.Thread(target=self._read, args=(stream, listener), daemon=True)
        self._reader.start()

    def ending(self) -> str:
        self._reader.join(1)
        lines = "".join(f"\n  {line}" for line in list(self._tail))
        return f". Its last output:{lines}" * bool(lines)

    def _read(self, stream: IO[bytes], listener: Listener) -> None:
        with stream:
            while line := stream.readline(_MAX_LINE_BYTES):
                self._tail.append(text := line.decode(errors="replace").rstrip())
                listener(Printed(text))


@dataclass(frozen=True)
class Surroundings:
    environment: Mapping[str, str]
    cwd: str | None = None
    is_heard: bool = True  # or else a child prints to this process's stderr

    @property
    def usable_cwd(self) -> str | None:
        """A restart must not depend on the folder from which a deployment was once started."""
        return self.cwd if self.cwd is None or os.path.isdir(self.cwd) else "/"


class Child:
    """`listener` is called on other threads."""

    def __init__(self, role: str, launch: Launch, listener: Listener, surroundings: Surroundings | None = None) -> None:
        self.freeze_timeout_s: float = FREEZE_TIMEOUT_S
        self._role, self._listener, self._sending = role, listener, threading.Lock()
        self._connection, theirs = Pipe()
        given = surroundings or Surroundings(os.environ, is_heard=False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tune.engine.runtime.child_main", _MODULES[role], str(theirs.fileno())],
                pass_fds=[fd for fd in (theirs.fileno(), launch.listener_fd) if fd is not None],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if given.is_heard else 2,  # the parent's stdout may be JSON
                stderr=subprocess.STDOUT,
                env={name: value for name, value in given.environment.items() if name not in SECRETS},
                cwd=given.usable_cwd,
                start_new_session=True,  # Ctrl-C goes to the parent alone
            )
        self.processes = [ProcessId(role, self._process.pid)]
        self._output = self._process.stdout and Output(self._process.stdout, listener)
        self.tell(launch)
        threading.Thread(target=self._watch, daemon=True).start()

    def tell(self, message: Launch | Instruction) -> None:
        with self._sending, contextlib.suppress(OSError):  # it has ended, which the listener hears
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def kill(self) -> None:
        self._process.kill()

    def _watch(self) -> None:
        try:
            error = self._hear_reports()
        except (EOFError, OSError):
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            hint = "; the system may have run out of memory" if code == -9 else ""
            ending = self._output.ending() if self._output and code != -9 else ""
            error = EngineError(f"the {self._role} {how}{hint}{ending}")
        self.kill()
        self._process.wait()
        with self._sending:
            self._connection.close()
        self._listener(Ended(error))

    def _hear_reports(self) -> ConfigError | EngineError:
        """Silence is counted in waits and not by the clock, so a pause of this process or the machine is none."""
        silent_s, allowance = 0.0, _SLOWER_START
        while silent_s < allowance * self.freeze_timeout_s:
            if not self._connection.poll(BEAT_S):
                silent_s += BEAT_S
                continue
            report: Report = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Report)
            if isinstance(report, Failure):
                return report.error()
            if isinstance(report, Beat | Progress | Ready):
                silent_s, allowance = 0.0, 1 if isinstance(report, Ready) else allowance
            self._listener(report)
        return EngineError(f"the {self._role} was frozen for {silent_s:.0f} s, and was killed")


def make_socket_folder() -> str:
    """Only its owner can enter it. A socket's path is limited to about 100 bytes."""
    return tempfile.mkdtemp(prefix="tune-", dir=None if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp")
