"""`tune scale`: changes how many replicas a running deployment has."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence

from tune.engine.errors import ConfigError
from tune.engine.models import hub
from tune.tuner.deploy import control, registry
from tune.tuner.deploy.control import Describe, Done, Said, Scale
from tune.tuner.deploy.layout import Layout
from tune.tuner.recipe import files


def scale(arguments: Sequence[str], hear: Callable[[Said], None]) -> Done:
    """Reads `[NAME] data=N`. Refuses a number that does not fit."""
    if len(arguments) > 2 or not (found := re.fullmatch(r"(?:parallel\.)?data=(.*)", arguments[-1])):
        raise ConfigError("expected a deployment's name and then data=N; `tune up` changes other settings")
    record = registry.named(arguments[0] if len(arguments) == 2 else None)
    status = control.ask(record, Describe()).status
    recipe = files.parse(
        record.recipe_yaml, f"the deployment {record.name}", status.variables, f"parallel.data={found[1]}"
    )
    cache_bytes = None
    if recipe.cluster.launcher == "local":
        with contextlib.chdir(status.cwd if os.path.isdir(status.cwd) else "/"):
            layout = Layout.of(recipe, hub.locate(recipe.model, weights=False), status)
        cache_bytes = layout.cache.size_bytes if recipe.cluster.is_one_machine and not layout.gpus else None
    return control.ask(record, Scale(recipe.parallel.data, cache_bytes), hear)
