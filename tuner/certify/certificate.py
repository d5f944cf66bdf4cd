"""Writes a tuned recipe with its certificate, and recognises one that a search wrote."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

import yaml

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.recipe import files
from tune.tuner.recipe.passwords import without_passwords
from tune.tuner.recipe.schema import Recipe
from tune.tuner.storage import saving


def verdict_in(file: Path) -> str | None:
    """Returns the verdict of the file's certificate, or None for a file that no search wrote."""
    with contextlib.suppress(ConfigError, yaml.YAMLError, RecursionError, LookupError, TypeError, ValueError):
        return str(yaml.safe_load(files.read_bytes(file))["certificate"]["verdict"])
    return None


def write(recipe: Recipe, out: Path, note: Callable[[str], None], sources: Iterable[Path] = ()) -> list[str]:
    """Writes the recipe, and returns the commands that serve it, measure it and test it again.

    A file at `out` is kept under another name, unless it is the result of a search that did not pass.
    """
    assert recipe.certificate
    text = files.dump(recipe)
    try:
        kept = saving.save(
            out,
            text,
            may_lose=lambda file: verdict_in(file) not in (None, "pass"),
            sources=sources,
            mode=files.mode_for(text),
        )
    except OSError as error:
        shown = without_passwords(text)
        raise EngineError(f"cannot write {out}: {error.strerror}. The tuned recipe is:\n{shown}") from error
    if kept:
        note(f"The earlier {out} is kept as {kept}.")
    path = shlex.quote(os.path.join(".", out) if str(out).startswith("-") else str(out))
    return [f"tune up {path}", f"tune bench serve {path} --qps {recipe.certificate.qps:g}", f"tune verify {path}"]
