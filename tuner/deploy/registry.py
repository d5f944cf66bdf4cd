"""The deployments that are running, one file each under $TUNE_HOME/deployments."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
import yaml

from tune.engine.errors import ConfigError, EngineError

_FORMAT_VERSION = 1


class Record(msgspec.Struct, frozen=True):
    version: int
    pid: int
    started: float  # tells the supervisor from a later process with its pid
    url: str
    recipe_yaml: str

    @property
    def name(self) -> str:
        return str(yaml.safe_load(self.recipe_yaml)["name"])


def home() -> Path:
    if chosen := os.environ.get("TUNE_HOME"):
        return Path(chosen)
    usual = "Library/Application Support" if sys.platform == "darwin" else ".local/state"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / usual) / "tune"


@contextmanager
def registered(url: str, recipe_yaml: str) -> Iterator[None]:
    record = Record(_FORMAT_VERSION, os.getpid(), psutil.Process().create_time(), url, recipe_yaml)
    file = home() / "deployments" / f"{record.pid}.json"
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(".tmp")
        draft.write_bytes(msgspec.json.encode(record))
        draft.replace(file)
    except OSError as error:
        raise ConfigError(
            f"cannot write to {file.parent}: {error.strerror}; set TUNE_HOME to another folder"
        ) from error
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


def running() -> list[Record]:
    """Also clears away the records of supervisors that were killed."""
    records = []
    for file in sorted((home() / "deployments").glob("*.json")):
        try:
            record = msgspec.json.decode(file.read_bytes(), type=Record)
            if _alive(record):
                records.append(record)
            else:
                file.unlink()
        except (OSError, msgspec.DecodeError):
            continue  # removed meanwhile, or not ours
    return records


def stop(record: Record, timeout_s: float = 30) -> None:
    """Returns once the deployment has ended."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(record.pid).terminate()
    deadline = time.monotonic() + timeout_s
    while _alive(record):
        if time.monotonic() > deadline:
            raise EngineError(f"the deployment at {record.url} (process {record.pid}) did not stop in {timeout_s:g} s")
        time.sleep(0.05)


def named(name: str | None) -> Record:
    """Returns the running deployment with that name or URL, or else the only one."""
    records = running()
    if len(matching := [record for record in records if name in (None, record.name, record.url)]) == 1:
        return matching[0]
    listed = ", ".join(f"{record.name} at {record.url}" for record in records)
    raise ConfigError(f"give the name or URL of one of these: {listed}" if records else "no deployment is running")


def _alive(record: Record) -> bool:
    try:
        process = psutil.Process(record.pid)
        # The start time is derived from the boot time, which moves when the clock is adjusted.
        return abs(process.create_time() - record.started) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
