"""Has the simulator choose which splits between prefill and decode replicas are worth a real trial."""

import time

from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.space import speculates
from tune.tuner.search.strategy import SearchContext
from tune.tuner.simulate.scenario import MIN_SIMULATED_REQUESTS, Scenario
from tune.tuner.simulate.step_timing import calibrate
from tune.tuner.trial.settings import Settings

_NUM_KEPT = 2
# The calibration takes this share of the budget, within these bounds, and all the simulations take as much again.
_SHARE_OF_BUDGET = 0.03
_MIN_DURATION_S = 2.0
_MAX_DURATION_S = 15.0


def without_poor_splits(context: SearchContext, working_settings: Settings, layouts: list[Settings]) -> list[Settings]:
    """Calibrates the working settings, simulates the splits that share their step times, and drops all but the best.

    Layouts that this calibration says nothing about all stay.
    """
    calibrated = context.recipe.changed(working_settings)
    recipes = [context.recipe.changed(working_settings | layout) for layout in layouts]
    splits = {index: recipe for index, recipe in enumerate(recipes) if _is_split_of(recipe, calibrated)}
    if len(splits) <= _NUM_KEPT or speculates(calibrated):
        return layouts

    duration_s = max(min(_SHARE_OF_BUDGET * context.budget_s, _MAX_DURATION_S), _MIN_DURATION_S)
    trial_server = context.trial_server
    server = trial_server.serve(working_settings)
    calibration, _ = trial_server.undisturbed(lambda: calibrate(server, trial_server.widest_limits(), duration_s))
    capacities = {}
    for index, recipe in splits.items():
        scenario = Scenario(
            calibration=calibration,
            recipe=recipe,
            traffic=context.traffic,
            num_requests=MIN_SIMULATED_REQUESTS * len(calibrated.slots),
            seed=context.seed,
            deadline=time.monotonic() + duration_s / len(splits),
        )
        capacities[index] = scenario.capacity()

    ranked = sorted(capacities, key=lambda index: -capacities[index])
    shown = ", ".join(f"{_pool_sizes(splits[index])} {capacities[index]:.3g}" for index in ranked)
    context.observer.note(f"Simulated requests/s by prefill+decode: {shown}. The first {_NUM_KEPT} get a trial.")
    return [layout for index, layout in enumerate(layouts) if index not in ranked[_NUM_KEPT:]]


def _is_split_of(recipe: Recipe, calibrated: Recipe) -> bool:
    """Whether the recipe has two pools, with as many replicas in all as the calibrated one, and of the same shape."""
    has_same_shape = {*recipe.slots, *calibrated.slots} == {calibrated.parallel}
    return len(recipe.pools) > 1 and len(recipe.slots) == len(calibrated.slots) and has_same_shape


def _pool_sizes(recipe: Recipe) -> str:
    decode, prefill = recipe.pools
    return f"{prefill.min}+{decode.min}"
