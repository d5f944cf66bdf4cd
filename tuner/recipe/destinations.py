"""Checks, before a run, that its results can be written, and that they would replace nothing that it reads."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tune.engine.errors import ConfigError
from tune.tuner.recipe.files import Loaded
from tune.tuner.storage import saving

_START_BYTES = 1024
_IN_A_REPORT = b"default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_START_OF_A_RESULT = re.compile(rb'\{\s*"version": \d+,\s*"kind": "\w+",\s*"date": ')


def is_own_result(file: Path) -> bool:
    """Says whether tune wrote it, as a report or as a benchmark's result."""
    start = saving.start_of(file, _START_BYTES)
    return _IN_A_REPORT in start or bool(_START_OF_A_RESULT.match(start))


def sources_of(loaded: Loaded) -> list[Path]:
    """Returns the files that a result is made from."""
    dataset = loaded.recipe.workload.dataset
    return loaded.files if dataset == "random" else [*loaded.files, Path(dataset).expanduser()]


def check(paths: Mapping[str, Path | None], loaded: Loaded) -> None:
    """`paths` are by flag. Their folders need not exist yet."""
    taken = dict[str, str]()
    for flag, path in paths.items():
        if path is None:
            continue
        if is_among(path, loaded.files):
            raise ConfigError(f"{flag} {path} is the recipe, or one that it extends; choose another file")
        if is_among(path, [Path(os.path.expanduser(loaded.recipe.workload.dataset))]):
            raise ConfigError(f"{flag} {path} is the workload; choose another file")
        if (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise ConfigError(f"{other} and {flag} would both go to {path}; give one of them another file")
        nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
        needed = [nearest, path.resolve().parent] if path.is_file() else [nearest]  # the new file is made beside it
        if os.path.isdir(nearest) == (nearest is path) or not all(os.access(each, os.W_OK) for each in needed):
            raise ConfigError(f"cannot write {path}; give {flag} a file in a folder that you can write to")


def is_among(path: Path, others: Iterable[Path]) -> bool:
    return os.path.exists(path) and any(os.path.exists(other) and path.samefile(other) for other in others)
