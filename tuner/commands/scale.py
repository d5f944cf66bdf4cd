"""`tune scale`: changes how many replicas a running deployment has."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence

from tune.engine.config.schema import SIZES
from tune.engine.errors import ConfigError
from tune.engine.models.loading import hub
from tune.tuner.deploy.plan.layout import Layout
from tune.tuner.deploy.registry import control
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.registry.control import Describe, Done, Said, Scale
from tune.tuner.recipe import files
from tune.tuner.report.deployment import show_said, show_update


def run(arguments: list[str], start: float) -> None:
    """Runs `tune scale`. `start` is when the command began, by `time.monotonic`."""
    done = scale(arguments, show_said)
    show_update(done, time.monotonic() - start)


def scale(arguments: Sequence[str], hear: Callable[[Said], None]) -> Done:
    """Reads `[NAME] data=N`, or `prefill=N` and `decode=N`. Refuses numbers that do not fit."""
    name, given = (None, arguments) if "=" in arguments[0] else (arguments[0], arguments[1:])
    knobs = {alias: knob for knob in SIZES for alias in (knob, knob.partition(".")[2])}
    pairs = [each.partition("=") for each in given]
    if not pairs or not all(key in knobs and value not in ("", "null") for key, _, value in pairs):
        raise ConfigError(
            "expected a deployment's name and then data=N, prefill=N or decode=N; `tune up` changes other settings"
        )
    record = registry.named(name)
    status, overrides = control.ask(record, Describe()).status, [f"{knobs[key]}={value}" for key, _, value in pairs]
    recipe = files.parse(record.recipe_yaml, f"the deployment {record.name}", status.variables, *overrides)
    values = recipe.model_dump(mode="json")
    sizes = {knobs[key]: functools.reduce(dict.__getitem__, knobs[key].split("."), values) for key, _, _ in pairs}
    cache_bytes = None
    if recipe.cluster.launcher == "local":
        with contextlib.chdir(status.cwd if os.path.isdir(status.cwd) else "/"):
            layout = Layout.of(recipe, hub.locate(recipe.model, weights=False), status)
        cache_bytes = layout.cache.size_bytes if recipe.cluster.is_one_machine and not layout.gpus else None
    return control.ask(record, Scale(sizes, cache_bytes), hear)
