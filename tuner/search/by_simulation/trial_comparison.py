"""Compares a real trial with a simulation of its very requests, to find how far the simulator is off."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tune.engine.config.slo import Slo
from tune.engine.steps import TimedStep
from tune.tuner.bench.acceptance import Acceptance
from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies, percentile_of
from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.state import Trial
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.drafting import Drafting
from tune.tuner.simulate.simulator import simulate
from tune.tuner.trial.probe import Probe
from tune.tuner.trial.settings import Settings

_PRIOR_REQUESTS = 100  # a trial's bias counts by its requests against this many that showed none


@dataclass(frozen=True, kw_only=True)
class RealRun:
    """What the client and the server saw of one probe."""

    probe: Probe
    results: list[Result]
    steps: list[TimedStep]
    acceptance: Acceptance | None  # if the server speculated


def compare_with_simulation(
    settings: Settings, real: RealRun, recipe: Recipe, calibration: Calibration, seed: int
) -> Trial:
    """Returns the trial of these settings, with the simulator's bias but without a capacity. `recipe` has them."""
    # The machine's speed at this moment is no merit of the settings. But a draft model's own time is a cost.
    slowness = calibration.cost.slowness(real.steps)
    drafting_slowness = max(slowness, 1.0) if recipe.speculative.runs_a_model else 1.0
    drafting = Drafting.of(real.acceptance, real.results, drafting_slowness) if real.acceptance else None
    firsts = [result for result in real.results if result.turn == 0]
    samples = [result.sample for result in firsts if result.sample]
    arrivals = [result.due - firsts[0].due for result in firsts]
    served = {(result.conversation, result.turn): result for result in real.results if not result.error}

    def simulated(slowness: float) -> list[Result]:
        run = simulate(calibration, recipe, samples, arrivals, seed, slowness, drafting=drafting)
        return [result for result in run if (result.conversation, result.turn) in served]

    predicted = simulated(1.0)
    at_same_speed = simulated(slowness / drafting_slowness)
    return Trial(
        settings=settings,
        probes=[real.probe],
        predicted_s=Probe.of(real.probe.qps, predicted, recipe.slos).measured_s if predicted else {},
        bias={slo.name: _bias(slo, list(served.values()), at_same_speed) for slo in recipe.slos},
        steps=[] if drafting else real.steps,  # a calibration is of an engine that does not speculate
        drafting=drafting,
    )


def _bias(slo: Slo, measured: Sequence[Result], simulated: Sequence[Result]) -> float:
    """Returns measured latency over simulated, shrunk toward 1 for a short run."""
    measured_s = [value for result in measured for value in latencies(result, slo.metric)]
    simulated_s = [value for result in simulated for value in latencies(result, slo.metric)]
    if not (measured_s and simulated_s):
        return 1.0
    # A short run cannot show a high percentile, so it is lowered until five samples lie beyond it.
    percentile = slo.percentile and min(slo.percentile, max(50.0, 100 - 500 / len(measured_s)))
    ratio = percentile_of(measured_s, percentile) / percentile_of(simulated_s, percentile)
    return float(ratio ** (len(measured) / (len(measured) + _PRIOR_REQUESTS))) if 0 < ratio < math.inf else 1.0
