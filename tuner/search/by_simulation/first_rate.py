"""Plans a certification from simulated runs: the rate of its first attempt, and how long that will take."""

import math
import time
from collections.abc import Sequence

from tune.tuner.bench.client import Result
from tune.tuner.certify.attempt import wall_qps_of
from tune.tuner.certify.evidence import PLANNED_USAGE
from tune.tuner.certify.sequential_test import SequentialTest, SloResult, risk_of
from tune.tuner.recipe.schema import Recipe
from tune.tuner.simulate.scenario import Scenario

_CERTIFYING_RATE_FACTORS = (1.0, 0.85, 1.2, 0.7)  # of the usual rate, in order of preference
_HOPEFUL_WEIGHT = 1.5  # of evidence; a run that is expected to reach less is unlikely to pass


def certifying_s(run: Sequence[Result], recipe: Recipe) -> float:
    """Returns how long an attempt would need, if its requests came as those of a simulated run."""
    return _sequential_test(run, recipe).requests_needed(usage=PLANNED_USAGE) / wall_qps_of(run)


def certifiable_rate(scenario: Scenario, capacity: float, end: float) -> float:
    """Returns the rate to certify at. That is usually the scenario's rate with headroom.

    Where time is short, a pass may be likelier at a lower rate, with fewer late requests, or at a higher one, with more
    requests. A bolder start gains nothing: a steady machine leaves time to climb, and a drifting one would not pass.
    """
    usual_qps = scenario.rate_with_headroom(capacity)
    likely_weights: dict[float, float] = {}
    for factor in _CERTIFYING_RATE_FACTORS:
        qps = min(usual_qps * factor, 0.9 * capacity)
        run = scenario.run(qps)
        slo_result = _sequential_test(run, scenario.recipe)
        likely_weights[qps] = slo_result.likely_weight_after(wall_qps_of(run) * (end - time.monotonic()))
        if likely_weights[qps] >= -math.log(risk_of(0)) or time.monotonic() > scenario.deadline:
            break
    best_qps = max(likely_weights, key=likely_weights.__getitem__)
    # If no rate is likely to pass in time, the next command may as well try the usual one.
    return best_qps if likely_weights[best_qps] > _HOPEFUL_WEIGHT else usual_qps


def _sequential_test(run: Sequence[Result], recipe: Recipe) -> SloResult:
    """Returns what a first attempt would make of a simulated run."""
    test = SequentialTest(recipe.slos, risk_of(0), is_paced=recipe.scheduler.policy == "slo")
    for result in run:
        test.add(result)
    return test.look()
