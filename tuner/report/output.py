"""Saves a report or a result to a file, and tells the user."""

from collections.abc import Iterable
from pathlib import Path

from tune.engine.errors import EngineError
from tune.tuner.recipe import destinations
from tune.tuner.report.terminal import say
from tune.tuner.storage import saving


def write_result(path: Path, text: str, sources: Iterable[Path]) -> None:
    """Replaces only a file that tune wrote, and keeps any other under a new name. See `saving.save` for `sources`."""
    try:
        backup = saving.save(path, text, may_lose=destinations.is_own_result, sources=sources)
    except OSError as error:
        raise EngineError(f"cannot write {path}: {error.strerror}") from error
    if backup:
        say(f"Wrote {path}. The file that was there is kept as {backup}.")
    else:
        say(f"Wrote {path}")
