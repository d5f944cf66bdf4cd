"""The deployments that are running, one file each under $TUNE_HOME/deployments."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import psutil

from tune.engine.errors import ConfigError

_FORMAT_VERSION = 1


class Record(msgspec.Struct, frozen=True):
    version: int
    pid: int
    started: float  # tells the supervisor from a later process with its pid
    url: str
    recipe_yaml: str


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


def _alive(record: Record) -> bool:
    try:
        process = psutil.Process(record.pid)
        # The start time is derived from the boot time, which moves when the clock is adjusted.
        return abs(process.create_time() - record.started) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
