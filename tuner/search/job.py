"""What surrounds a search: its targets, and the recipe that it writes."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import parse_flags
from tune.tuner.search.study import Outcome

_FORMAT_VERSION = 1


def with_slos(recipe: Recipe, flags: Sequence[str]) -> Recipe:
    """Returns the recipe with the `--slo` flags, if there are any, in place of its own SLOs."""
    given = parse_flags(flags)
    recipe = recipe.model_copy(update={"slo": given}) if given else recipe
    if not recipe.slo:
        raise ConfigError("a search needs a target, such as --slo p99_e2e=500ms, or `slo` in the recipe")
    for slo in recipe.slos:
        if slo.metric in ("itl", "tpot") and recipe.workload.output_len < 2:
            raise ConfigError(f"{slo.name} needs a workload.output_len of at least 2")
    return recipe


def output_path(loaded: files.Loaded, out: Path | None) -> Path:
    """Checks now that the result can be written later, and not over the input."""

    def is_input(path: Path) -> bool:
        return loaded.file is not None and path.exists() and path.samefile(loaded.file)

    if out is None:
        out = Path(f"{loaded.recipe.name}.tuned.yaml")
        out = out.with_suffix(".tuned.yaml") if is_input(out) else out
    if is_input(out):
        raise ConfigError(f"--out {out} is the recipe being tuned; choose another file")
    if out.is_dir() or not out.parent.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise ConfigError(f"cannot write {out}; give --out a file in a folder that you can write to")
    return out


def write_result(recipe: Recipe, outcome: Outcome, out: Path) -> list[str]:
    """Writes the best recipe, if any settings met the SLOs. Returns the commands that serve and measure it."""
    if not outcome.best.qps:
        return []
    text = files.dump(recipe.changed(outcome.best.settings))
    try:
        out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise EngineError(f"cannot write {out}: {error.strerror}. The tuned recipe is:\n{text}") from error
    path = shlex.quote(os.path.join(".", out) if str(out).startswith("-") else str(out))
    return [f"tune up {path}", f"tune bench serve {path} --qps {outcome.qps_to_try:.3g}"]


def to_json(outcome: Outcome, out: Path, commands: list[str]) -> dict[str, Any]:
    return {
        "version": _FORMAT_VERSION,
        "verdict": outcome.verdict,
        "qps": outcome.checks[-1].qps if outcome.verdict == "met" else None,
        "settings": outcome.best.settings,
        "recipe": str(out) if commands else None,
        "commands": commands,
        "elapsed_s": outcome.elapsed_s,
        "error": outcome.error,
        "idle": outcome.idle,
        "trials": outcome.trials,
        "checks": outcome.checks,
    }
