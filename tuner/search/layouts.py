"""The ways to spread a model over the devices, for a search to choose among."""

import contextlib
import itertools
from typing import Any

from tune.engine.config.schema import SIZES
from tune.engine.models.loading import hub
from tune.engine.runtime.placement import choose_gpu
from tune.kernels import host
from tune.kernels.gpu import driver
from tune.tuner.deploy.plan.layout import Layout
from tune.tuner.recipe.schema import Recipe

KNOBS = ("parallel.tensor", "parallel.pipeline", *SIZES, "disaggregation.prefill_tensor")
_LARGEST_SPLIT = 8  # of a tensor or a pipeline, unless the recipe or search.space has more


def is_searched(recipe: Recipe) -> bool:
    return recipe.num_workers > 1 or any(knob in recipe.search.space for knob in KNOBS)


def most_workers(recipe: Recipe) -> int:
    """That have a GPU, or their threads' cores, to themselves."""
    device = recipe.device
    if choose_gpu(device, []):
        return len(driver.gpus() if device.ids == "auto" else device.ids)
    return host.usable_cores() // _at_least(device.threads)


def default_choices(recipe: Recipe) -> dict[str, list[Any]]:
    """The ways to split the recipe's replicas, or else the factors of its workers. A range is left as it is."""
    if recipe.autoscales:
        return {}
    if recipe.disaggregation.model_fields_set:
        counts = list(range(1, len(recipe.slots) + 1))
        decode = {"disaggregation.decode": counts} if recipe.parallel.data == 1 or recipe.disaggregation.decode else {}
        return {"disaggregation.prefill": [0, *counts[:-1]]} | decode
    workers = min(recipe.num_workers, max(most_workers(recipe), 1))
    factors = [size for size in range(1, workers + 1) if workers % size == 0]
    splits = [size for size in factors if size <= _LARGEST_SPLIT]
    return dict(zip(KNOBS, (splits, splits if not recipe.parallel.layers else [], factors), strict=False))


def is_crowded(recipe: Recipe) -> bool:
    return recipe.num_workers > max(most_workers(recipe), 1)


def that_fit(recipe: Recipe, choices: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Returns those with the most workers first, and of those the least split. No server may hold memory meanwhile."""
    knobs, found = [knob for knob in KNOBS if knob in choices], list[tuple[Recipe, dict[str, Any]]]()
    keeps_replicas = "disaggregation.prefill" in choices and not any(knob in recipe.search.space for knob in SIZES)
    for values in itertools.product(*(choices[knob] for knob in knobs)):
        with contextlib.suppress(ValueError):
            changed = recipe.changed(layout := dict(zip(knobs, values, strict=True)))
            if (not keeps_replicas or len(changed.slots) == len(recipe.slots)) and _fits(changed):
                found.append((changed, layout))
    found.sort(key=lambda each: (-each[0].num_workers, -len(each[0].slots), each[0].parallel.pipeline))
    return [layout for _, layout in found]


def _fits(recipe: Recipe) -> bool:
    """Raises ValueError for a lack of memory."""
    fewest_threads = min(recipe.search.space.get("device.threads", [recipe.device.threads]), key=_at_least)
    changed = recipe.changed({"device.threads": fewest_threads})
    return not is_crowded(changed) and bool(Layout.of(changed, hub.locate(changed.model, weights=False)))


def _at_least(threads: int | str) -> int:
    return 1 if threads == "auto" else int(threads)
