"""Has the simulator choose which splits between prefill and decode are worth a real trial."""

import time

from tune.tuner.search.method import Context
from tune.tuner.search.space import Settings, speculates
from tune.tuner.simulate.forecast import FEWEST, Forecast
from tune.tuner.simulate.step_timing import calibrate

_KEPT = 2
_SHARE_OF_BUDGET, _LONGEST_S = 0.03, 15.0  # for the calibration, and again for the simulations


def screened(context: Context, working: Settings, layouts: list[Settings]) -> list[Settings]:
    """Only splits of as many like replicas as `working` has take its time for a step. All else stays."""
    c, own = context, context.recipe.changed(working)
    recipes = [c.recipe.changed(working | layout) for layout in layouts]
    alike = [
        index
        for index, each in enumerate(recipes)
        if len(each.pools) > 1 and len(each.slots) == len(own.slots) and {*each.slots, *own.slots} == {own.parallel}
    ]
    if len(alike) <= _KEPT or speculates(own):
        return layouts
    span_s = max(min(_SHARE_OF_BUDGET * c.budget_s, _LONGEST_S), 2.0)
    server = c.stage.serve(working)
    calibration, _ = c.stage.undisturbed(lambda: calibrate(server, c.stage.widest_limits(), span_s))
    rates = {}
    for index in alike:
        deadline = time.monotonic() + span_s / len(alike)
        count = FEWEST * len(own.slots)
        rates[index] = Forecast(calibration, recipes[index], c.traffic, count, c.seed, deadline=deadline).capacity()
    ranked = sorted(rates, key=lambda index: -rates[index])
    shown = (f"{recipes[at].pools[1].min}+{recipes[at].pools[0].min} {rates[at]:.3g}" for at in ranked)
    c.observer.note(f"Simulated requests/s by prefill+decode: {', '.join(shown)}. The first {_KEPT} get a trial.")
    return [layout for index, layout in enumerate(layouts) if index not in ranked[_KEPT:]]
