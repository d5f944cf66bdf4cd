"""The Pareto front of a search: the most traffic that any settings carry, at limits tighter or looser than the SLOs."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tune.tuner.search.state import FrontPoint, Trial
from tune.tuner.simulate.scenario import Scenario, exact_statistic
from tune.tuner.trial.settings import Settings

_LIMIT_FACTORS = (1.5, 2.0, 0.75, 3.0, 0.5)  # the most useful first, in case time runs out


def simulated_front(scenarios: Sequence[tuple[Settings, Scenario]], qps: float, deadline: float) -> list[FrontPoint]:
    """Simulates some settings with all limits scaled alike. The first is the winner, whose capacity is `qps`.

    These runs are short, so their rates are scaled to agree with that capacity.
    """
    winner, winners_scenario = scenarios[0]
    short_qps = winners_scenario.capacity(exact_statistic, qps)
    if not short_qps:
        return []
    points = [FrontPoint(1.0, qps, winner)]
    for factor in _LIMIT_FACTORS:
        for settings, scenario in scenarios:
            limits = {slo.name: f"{slo.limit_s * factor * 1e3:f}ms" for slo in scenario.recipe.slos}
            scaled = replace(scenario, recipe=scenario.recipe.model_copy(update={"slo": limits}))
            capacity = scaled.capacity(exact_statistic, qps * factor**0.5)
            if time.monotonic() >= deadline:  # and so that estimate is unfinished
                return _undominated(points)
            points.append(FrontPoint(factor, capacity * qps / short_qps, settings))
    return _undominated(points)


def measured_front(trials: Iterable[Trial]) -> list[FrontPoint]:
    """Returns the front of the trials' probes. One that stopped early or fell behind shows no latency."""
    probes = [(trial, probe) for trial in trials for probe in trial.probes]
    steady = [
        (trial, probe) for trial, probe in probes if probe.met or (1 < probe.strain < 10 and not probe.stopped_early)
    ]
    return _undominated([FrontPoint(probe.strain, probe.qps, trial.settings) for trial, probe in steady])


def _undominated(points: list[FrontPoint]) -> list[FrontPoint]:
    """Keeps the points that carry more than any with tighter limits."""
    front: list[FrontPoint] = []
    for point in sorted(points, key=lambda each: (each.limit_factor, -each.qps)):
        if point.qps > (front[-1].qps if front else 0):
            front.append(point)
    return front
