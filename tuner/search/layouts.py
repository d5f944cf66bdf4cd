"""The ways to spread a model over the devices, for a search to choose among."""

import itertools
import math
from typing import Any

from tune.engine.models import hub
from tune.engine.placement import choose_gpu
from tune.kernels import host
from tune.kernels.gpu import driver
from tune.tuner.deploy.layout import Layout
from tune.tuner.recipe.schema import Recipe

KNOBS = ("parallel.tensor", "parallel.pipeline", "parallel.data")
_LARGEST_SPLIT = 8  # of a tensor or a pipeline, unless the recipe or search.space has more


def workers_of(recipe: Recipe) -> int:
    return recipe.parallel.workers * recipe.parallel.data


def is_searched(recipe: Recipe) -> bool:
    return workers_of(recipe) > 1 or any(knob in recipe.search.space for knob in KNOBS)


def most_workers(recipe: Recipe) -> int:
    """That have a GPU, or their threads' cores, to themselves."""
    device = recipe.device
    if choose_gpu(device, []):
        return len(driver.gpus() if device.ids == "auto" else device.ids)
    return host.usable_cores() // _at_least(device.threads)


def default_choices(recipe: Recipe) -> dict[str, list[Any]]:
    """The factors of as many workers as the recipe has. Where it has one, the knobs that search.space names will do."""
    workers = min(workers_of(recipe), max(most_workers(recipe), 1))
    factors = [size for size in range(1, workers + 1) if workers % size == 0]
    splits = [size for size in factors if size <= _LARGEST_SPLIT]
    return dict(zip(KNOBS, (splits, splits if not recipe.parallel.layers else [], factors), strict=True))


def is_crowded(recipe: Recipe) -> bool:
    return workers_of(recipe) > max(most_workers(recipe), 1)


def that_fit(recipe: Recipe, choices: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Returns those with the most workers first, and of those the least split. No server may hold memory meanwhile."""
    sizes = sorted(itertools.product(*(choices[knob] for knob in KNOBS)), key=lambda s: (-math.prod(s), -s[2], s[1]))
    return [layout for each in sizes if _fits(recipe, layout := dict(zip(KNOBS, each, strict=True)))]


def _fits(recipe: Recipe, layout: dict[str, Any]) -> bool:
    fewest_threads = min(recipe.search.space.get("device.threads", [recipe.device.threads]), key=_at_least)
    try:
        changed = recipe.changed(layout | {"device.threads": fewest_threads})
        return not is_crowded(changed) and bool(Layout.of(changed, hub.locate(changed.model, weights=False)))
    except ValueError:
        return False


def _at_least(threads: int | str) -> int:
    return 1 if threads == "auto" else int(threads)
