"""Child processes that report how their start goes, and that end when their parent does.

Parent and child share one connection. The launch goes down it and reports come back. When the parent
is gone, however it went, the connection closes, and the child cleans up and exits.
"""

import contextlib
import gc
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import msgspec

from tune.engine.errors import ConfigError, EngineError, NotEnoughMemory
from tune.engine.protocol import EngineInfo

_STOP_TIMEOUT_S = 5.0
_FAILURES = {"no memory": NotEnoughMemory, "bad input": ConfigError, "failed": EngineError}


class Launch(msgspec.Struct, frozen=True):
    """What a child is told."""

    config_json: str
    model_folder: str | None
    socket_folder: str  # only its owner can enter it, and so reach the core
    server_json: str | None = None
    listener_fd: int | None = None

    @property
    def folder(self) -> Path | None:
        return None if self.model_folder is None else Path(self.model_folder)

    @property
    def core_address(self) -> str:
        return f"ipc://{self.socket_folder}/core"


class _Report(msgspec.Struct):
    kind: str  # "progress", "ready" or one of _FAILURES
    text: str = ""
    info: EngineInfo | None = None


class Parent:
    """A child's view of its parent."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def progress(self, text: str) -> None:
        self._send(_Report("progress", text))

    def ready(self, info: EngineInfo) -> None:
        self._send(_Report("ready", info=info))

    def failed(self, error: ConfigError | EngineError) -> None:
        self._send(_Report(next(kind for kind, cls in _FAILURES.items() if isinstance(error, cls)), str(error)))

    def _send(self, report: _Report) -> None:
        with contextlib.suppress(OSError):  # the parent is gone, and the watcher is about to exit
            self._connection.send_bytes(msgspec.msgpack.encode(report))


class Children:
    """The processes of one engine, and the folder of their sockets."""

    def __init__(self, config_json: str, model_folder: Path | None) -> None:
        folder = None if model_folder is None else str(model_folder)
        self.launch = Launch(config_json, folder, tempfile.mkdtemp(prefix="tune-"))
        self._children: dict[Connection, tuple[str, subprocess.Popen[bytes]]] = {}

    def start(self, name: str, module: str, launch: Launch | None = None) -> None:
        """Runs main(launch, parent) of a module in a new interpreter."""
        launch = launch or self.launch
        mine, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, module, str(theirs.fileno())],
                pass_fds=[fd for fd in (theirs.fileno(), launch.listener_fd) if fd is not None],
                stdin=subprocess.DEVNULL,
                stdout=2,  # the parent's stdout may be JSON
                start_new_session=True,  # Ctrl-C goes to the parent alone
            )
        self._children[mine] = (name, process)
        mine.send_bytes(msgspec.msgpack.encode(launch))

    def wait_until_ready(self, progress: Callable[[str], None]) -> EngineInfo:
        starting = set(self._children)
        while True:
            connection, report = self._next_report()
            if report.info is None:
                progress(report.text)
                continue
            starting.remove(connection)
            if not starting:
                return report.info

    def check(self) -> None:
        """Raises if a child has ended."""
        while wait(list(self._children), 0):
            self._next_report()

    def wait_for_failure(self) -> NoReturn:
        while True:
            self._next_report()

    def stop(self) -> None:
        for _, process in self._children.values():
            process.terminate()
        for connection, (_, process) in self._children.items():
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            connection.close()
        self._children.clear()
        shutil.rmtree(self.launch.socket_folder, ignore_errors=True)

    def _next_report(self) -> tuple[Connection, _Report]:
        """Raises what a child failed with."""
        readable = wait(list(self._children))
        connection = next(candidate for candidate in self._children if candidate in readable)
        try:
            report = msgspec.msgpack.decode(connection.recv_bytes(), type=_Report)
        except (EOFError, OSError):
            name, process = self._children[connection]
            code = process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            hint = "; the system may have run out of memory" if code == -9 else ""
            raise EngineError(f"the {name} {how}{hint}") from None
        if report.kind in _FAILURES:
            raise _FAILURES[report.kind](report.text)
        return connection, report


def _import_quickly(module: str) -> ModuleType:
    """transformers only reads configs and tokenizers here. If it finds torch, it takes seconds longer to do so."""
    gc.disable()
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("transformers")
    del sys.modules["torch"]
    imported = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    return imported


def _run_child(module: str, connection: Connection) -> None:
    try:
        launch = msgspec.msgpack.decode(connection.recv_bytes(), type=Launch)
    except EOFError:
        return  # the parent was interrupted while it started this process

    def exit_with_parent() -> None:
        wait([connection])
        shutil.rmtree(launch.socket_folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    parent = Parent(connection)
    try:
        _import_quickly(module).main(launch, parent)
    except (ConfigError, EngineError) as error:
        parent.failed(error)
        sys.exit(1)


if __name__ == "__main__":
    _run_child(sys.argv[1], Connection(int(sys.argv[2])))
