"""The folder in which tune keeps what outlives a command."""

import os
import sys
from pathlib import Path

from tune.engine.errors import ConfigError
from tune.tuner.storage import saving


def home() -> Path:
    if chosen := os.environ.get("TUNE_HOME"):
        return Path(chosen).absolute()
    usual = "Library/Application Support" if sys.platform == "darwin" else ".local/state"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / usual) / "tune"


def open_private(file: Path, flags: int) -> int:
    """Returns a descriptor. The file and its folder are made if need be, for their owner alone."""
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.open(file, flags | os.O_CREAT, 0o600)
    except OSError as error:
        raise _unwritable(file, error) from error


def write(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        saving.save(file, content, may_lose=lambda _: True, mode=saving.PRIVATE)
    except OSError as error:
        raise _unwritable(file, error) from error


def _unwritable(file: Path, error: OSError) -> ConfigError:
    return ConfigError(f"cannot write to {file.parent}: {error.strerror}; set TUNE_HOME to another folder")
