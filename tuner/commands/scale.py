"""`tune scale`: changes how many replicas a running deployment has."""

import contextlib
import functools
import os
import time
from collections.abc import Sequence

from tune.engine.config.schema import SIZES
from tune.engine.errors import ConfigError
from tune.engine.models.loading import hub
from tune.tuner.deploy.plan.layout import Layout
from tune.tuner.deploy.registry import control
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.registry.control import DeploymentStatus, Describe, Scale
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.deployment import show_notice, show_update

# A size goes by its knob, such as parallel.data, or by the last part alone.
_KNOB_BY_KEY = {key: knob for knob in SIZES for key in (knob, knob.partition(".")[2])}


def run(arguments: list[str], start: float) -> None:
    """Runs `tune scale [NAME] data=N`, or with `prefill=N` and `decode=N`. `start` is by `time.monotonic`."""
    has_name = "=" not in arguments[0]
    given = _parse_sizes(arguments[1:] if has_name else arguments)
    record = registry.named(arguments[0] if has_name else None)
    status = control.ask(record, Describe()).status
    overrides = [f"{knob}={value}" for knob, value in given]
    recipe = files.parse(record.recipe_yaml, f"the deployment {record.name}", status.variables, *overrides)
    document = recipe.model_dump(mode="json")
    sizes = {knob: functools.reduce(dict.__getitem__, knob.split("."), document) for knob, _ in given}
    done = control.ask(record, Scale(sizes, _size_cache(recipe, status)), show_notice)
    show_update(done, time.monotonic() - start)


def _parse_sizes(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each argument's knob, and its value as it was typed."""
    pairs = [each.partition("=") for each in arguments]
    if not pairs or not all(key in _KNOB_BY_KEY and value not in ("", "null") for key, _, value in pairs):
        raise ConfigError(
            "expected a deployment's name and then data=N, prefill=N or decode=N; `tune up` changes other settings"
        )
    return [(_KNOB_BY_KEY[key], value) for key, _, value in pairs]


def _size_cache(recipe: Recipe, status: DeploymentStatus) -> int | None:
    """Returns the bytes of each KV cache, where replicas share this machine's memory. Raises if they do not fit."""
    if recipe.cluster.launcher != "local":
        return None
    with contextlib.chdir(status.cwd if os.path.isdir(status.cwd) else "/"):
        layout = Layout.of(recipe, hub.locate(recipe.model, weights=False), status)
    return layout.cache.size_bytes if recipe.cluster.is_one_machine and not layout.gpus else None
