"""Checks, before a run, that its results can be written, and that they would replace nothing that it reads."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tune.engine.errors import ConfigError
from tune.tuner.recipe.files import Loaded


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
        if os.path.isdir(nearest) == (nearest is path) or not os.access(nearest, os.W_OK):
            raise ConfigError(f"cannot write {path}; give {flag} a file in a folder that you can write to")


def is_among(path: Path, others: Iterable[Path]) -> bool:
    return os.path.exists(path) and any(os.path.exists(other) and path.samefile(other) for other in others)
