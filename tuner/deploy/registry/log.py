"""A deployment's log: one rotated file of plain or JSON lines, which `tune up` in the foreground also prints."""

import contextlib
import json
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO, Any, Literal

from tune.engine.config.knobs import memory_bytes
from tune.engine.errors import ConfigError
from tune.tuner.deploy.registry import records as registry
from tune.tuner.recipe.schema import Logs
from tune.tuner.report.terminal import escaped
from tune.tuner.storage import home as state

Level = Literal["info", "warning", "error"]

_UNPRINTED_LINES = 10_000
_POLL_S = 0.2


def file_of(name: str) -> Path:
    return state.home() / "logs" / f"{name}.log"


class _PrivateFile(RotatingFileHandler):
    def _open(self) -> Any:
        descriptor = state.open_private(Path(self.baseFilename), os.O_WRONLY | os.O_APPEND)
        return open(descriptor, "a", encoding="utf-8", errors="replace")

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs log lines, and not the service."""


class Log:
    def __init__(self, name: str, settings: Logs) -> None:
        self._file = _PrivateFile(file_of(name))
        self._secrets: set[str] = set()
        self._printer: threading.Thread | None = None
        self._unprinted = queue.Queue[str | None](_UNPRINTED_LINES)
        self.configure(settings)

    def configure(self, settings: Logs) -> None:
        self._as_json = settings.format == "json"
        self._file.maxBytes, self._file.backupCount = memory_bytes(settings.max_size, 0), settings.keep

    def hide(self, secret: str | None) -> None:
        """tune logs no key, but an external server may print its own."""
        self._secrets |= {secret} if secret else set()

    def redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

    def print_too(self) -> None:
        """A thread prints, so that a terminal or a pipe that is not read holds up nothing."""
        self._printer = threading.Thread(target=self._print, daemon=True)
        self._printer.start()

    def write(self, level: Level, source: str, message: str, **fields: Any) -> None:
        moment = datetime.fromtimestamp(fields.pop("time", time.time()), UTC).isoformat(timespec="milliseconds")
        head = {"time": moment.replace("+00:00", "Z"), "level": level, "source": source}
        message = self.redacted(message)
        fields = {name: self.redacted(value) if isinstance(value, str) else value for name, value in fields.items()}
        if self._as_json:
            line = json.dumps(head | {"message": message} | fields)
        else:
            pairs = "".join(f" {name}={_word(value)}" for name, value in fields.items())
            line = escaped(f"{head['time']} {level:7} {source}: {message}{pairs}").replace("\n", "\n  ")
        self._file.handle(logging.makeLogRecord({"msg": line}))
        if self._printer:
            with contextlib.suppress(queue.Full):
                self._unprinted.put_nowait(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        if self._printer:
            with contextlib.suppress(queue.Full):
                self._unprinted.put_nowait(None)
            self._printer.join(1)

    def _print(self) -> None:
        with contextlib.suppress(OSError), open(2, "wb", buffering=0, closefd=False) as stderr:
            while (line := self._unprinted.get()) is not None:
                stderr.write(f"{line}\n".encode(errors="replace"))


def _word(value: object) -> str:
    text = str(value)
    return text if text.isascii() and text.isprintable() and not set(text) & set(' "') else json.dumps(text)


def find(name: str | None) -> Path:
    """Without a name, takes the only running deployment's log, or else the only one."""
    known = sorted(file.stem for file in file_of("").parent.glob("*.log"))
    candidates = [name] if name else [record.name for record in registry.running(or_starting=True)] or known
    if len(candidates) == 1 and candidates[0] in known:
        return file_of(candidates[0])
    raise ConfigError(f"give the name of one of these: {', '.join(known)}" if known else "no deployment has a log")


def read(file: Path, last: int | None, follow: bool) -> Iterator[str]:
    """Yields the lines of the log and its rotated files, oldest first. With `follow` it goes on across rotations."""
    numbered = {
        int(each.suffix[1:]): each for each in file.parent.glob(f"{file.name}.*") if each.suffix[1:].isdecimal()
    }
    lines, stream = deque[bytes](maxlen=last), open(file, "rb")  # noqa: SIM115
    for _, older in sorted(numbered.items(), reverse=True):
        with contextlib.suppress(OSError), older.open("rb") as content:
            lines.extend(content)
    try:
        lines.extend(_whole_lines(stream))
        while True:
            yield from (line.decode(errors="replace") for line in lines)
            if not follow:
                return
            time.sleep(_POLL_S)
            with contextlib.suppress(FileNotFoundError):  # in the middle of a rotation
                lines = deque()
                is_rotated = not os.path.samestat(file.stat(), os.fstat(stream.fileno()))
                lines.extend(_whole_lines(stream))
                if is_rotated:
                    older_stream, stream = stream, open(file, "rb")  # noqa: SIM115
                    older_stream.close()
    finally:
        stream.close()


def _whole_lines(stream: IO[bytes]) -> Iterator[bytes]:
    for line in stream:
        if not line.endswith(b"\n"):
            stream.seek(-len(line), os.SEEK_CUR)
            return
        yield line
