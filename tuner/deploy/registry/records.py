"""The deployments that are running, and those that have failed, as files under $TUNE_HOME/deployments."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import yaml

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.storage import home as state

_FORMAT_VERSION = 1
_SLACK_S = 15.0  # beyond its grace period, a supervisor that has not ended is stuck


class Record(msgspec.Struct, frozen=True):
    version: int
    pid: int
    started: float  # tells the supervisor from a later process with its pid
    url: str
    recipe_yaml: str  # with any ${VARIABLE} as it was written
    socket_folder: str = ""
    has_started: bool = True
    grace_s: float = 0.0

    @property
    def name(self) -> str:
        return str(yaml.safe_load(self.recipe_yaml)["name"])


class Claim:
    """The right to a name. The system takes it back when this process ends, however that is."""

    def __init__(self, name: str) -> None:
        self._file = _folder() / f"{os.getpid()}.json"
        self._lock = state.open_private(_folder() / f"{name}.lock", os.O_RDWR)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise EngineError(f"another `tune up` has just started {name}; try again once that is ready") from None
        forget_failure(name)

    def publish(
        self, url: str, recipe_yaml: str, socket_folder: str = "", has_started: bool = True, grace_s: float = 0.0
    ) -> None:
        own = (_FORMAT_VERSION, os.getpid(), psutil.Process().create_time())
        state.write(
            self._file, msgspec.json.encode(Record(*own, url, recipe_yaml, socket_folder, has_started, grace_s))
        )

    def close(self) -> None:
        self._file.unlink(missing_ok=True)
        os.close(self._lock)


def running(*, or_starting: bool = False) -> list[Record]:
    """Also clears away what supervisors left that were killed."""
    records = []
    for file in sorted(_folder().glob("*.json")):
        with suppress(OSError, msgspec.DecodeError):  # removed meanwhile, or not ours
            record = msgspec.json.decode(file.read_bytes(), type=Record)
            if not is_alive(record):
                file.unlink()
            elif record.has_started or or_starting:
                records.append(record)
    return records


def find(name: str) -> Record | None:
    return next((record for record in running(or_starting=True) if record.name == name), None)


def named(name: str | None) -> Record:
    """Returns the deployment with that name or URL, or else the only one."""
    records = running(or_starting=True)
    if len(matching := [record for record in records if name in (None, record.name, record.url)]) == 1:
        return matching[0]
    listed = ", ".join(f"{record.name} at {record.url}" for record in records)
    unknown = f"no deployment is called {name}; " * bool(name)
    raise ConfigError(
        f"{unknown}give the name or URL of one of these: {listed}" if records else "no deployment is running"
    )


def take_down(name: str | None, *, at_once: bool) -> str:
    """Stops a deployment, or clears away one that has failed. Returns what it did."""
    failed = [each for each in failures() if name in (None, each)]
    if len(failed) == 1 and (name or not running(or_starting=True)):
        forget_failure(failed[0])
        return f"Cleared {failed[0]}, which had failed."
    stop(record := named(name), at_once=at_once)
    return f"Stopped {record.name} at {record.url}."


def stop(record: Record, *, at_once: bool = False) -> None:
    """Returns once the deployment has ended."""
    first = (signal.SIGQUIT, _SLACK_S) if at_once else (signal.SIGTERM, record.grace_s + _SLACK_S)
    for number, timeout_s in (first, (signal.SIGKILL, _SLACK_S)):
        with suppress(psutil.NoSuchProcess):
            (process := psutil.Process(record.pid)).send_signal(number)
            process.resume()  # in case of Ctrl-Z
        deadline = time.monotonic() + timeout_s
        while is_alive(record) and time.monotonic() < deadline:
            time.sleep(0.05)
        if not is_alive(record):
            return
    raise EngineError(f"the deployment at {record.url} (process {record.pid}) does not stop")


def memory_advice(but: str = "") -> str:
    return "".join(
        f"\nThe deployment {name} may hold the memory or devices that this needs; stop it with `tune down {name}`."
        for name in (record.name for record in running())
        if name != but
    )


def note_failure(name: str, cause: str) -> None:
    with suppress(ConfigError):
        state.write(_folder() / f"{name}.failed", cause.encode(errors="replace"))


def failures() -> dict[str, str]:
    """Returns why each deployment gave up, until its name is used again or taken down."""
    found = {}
    for file in sorted(_folder().glob("*.failed")):
        with suppress(OSError):
            found[file.stem] = file.read_text(errors="replace")
    return found


def forget_failure(name: str) -> None:
    (_folder() / f"{name}.failed").unlink(missing_ok=True)


def is_alive(record: Record) -> bool:
    try:
        process = psutil.Process(record.pid)
        # The start time is derived from the boot time, which moves when the clock is adjusted.
        is_same = abs(process.create_time() - record.started) < 5 or _holds_its_name(process, record)
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _holds_its_name(process: psutil.Process, record: Record) -> bool:
    return any(Path(file.path).name == f"{record.name}.lock" for file in process.open_files())


def _folder() -> Path:
    return state.home() / "deployments"
