"""Simulates what a search's report shows around its winner. None of it decides anything."""

import time

from tune.tuner.recipe.external import PARAM_PREFIX
from tune.tuner.search.by_simulation.space_simulator import FINAL_SEED_OFFSET, SpaceSimulator
from tune.tuner.search.front import simulated_front
from tune.tuner.search.goal import Candidate
from tune.tuner.search.space import POLICY
from tune.tuner.search.state import CurvePoint, FormatEstimate, FrontPoint
from tune.tuner.search.strategy import SearchContext
from tune.tuner.simulate.scenario import Scenario
from tune.tuner.trial.probe import Probe
from tune.tuner.trial.settings import Settings, is_live

_CURVE_LOADS = (0.1, 0.4, 0.7, 1.0, 1.25)  # shares of the winner's capacity


class ReportEstimates:
    """The estimates for one winner. Each gives what it has by its deadline."""

    def __init__(self, context: SearchContext, simulator: SpaceSimulator, winner: Candidate) -> None:
        self._context = context
        self._simulator = simulator
        self._winner = winner

    def latency_curves(self, own: Candidate, length_factor: int, deadline: float) -> dict[str, list[CurvePoint]]:
        """Returns latency against load: "after" for the winner, and "before" for the recipe if that differs."""
        curves = {"after": self._curve(self._winner.settings, length_factor, deadline)}
        if own.settings != self._winner.settings:
            curves["before"] = self._curve(own.settings, length_factor, deadline)
        return curves

    def smaller_formats(self, deadline: float) -> list[FormatEstimate]:
        """Returns what each would carry. The runs are short, so it is the winner's capacity times a ratio of two."""
        formats, simulator, winner = self._context.formats, self._simulator, self._winner

        def capacity(settings: Settings) -> float:
            return self._with_winners_bias(settings, deadline).capacity(guess=winner.qps)

        others = self._context.space.in_smaller_formats(winner.settings)
        short_qps = capacity(winner.settings) if any(map(simulator.calibration, others)) else 0.0
        scale = winner.qps / short_qps if short_qps and winner.qps else 1.0
        return [
            FormatEstimate(
                changes=formats.changes(settings),
                qps=scale * capacity(settings) if simulator.calibration(settings) else None,
                loss=formats.loss_of(settings),
                is_allowed=formats.allows(settings),
            )
            for settings in others
        ]

    def front(self, deadline: float) -> list[FrontPoint]:
        """Returns the Pareto front. The recipe's scheduler runs too, since fixed limits may hold back a looser SLO."""
        winner = self._winner
        if not (winner.qps and self._simulator.calibration(winner.settings)):
            return []
        own = self._context.space.own
        with_own_scheduler = winner.settings | {
            name: own[name] for name in own if is_live(name) or name.startswith(PARAM_PREFIX)
        }
        contenders = [winner.settings]
        if with_own_scheduler != winner.settings and winner.settings.get(POLICY) != "slo":
            contenders.append(with_own_scheduler)
        scenarios = [(settings, self._with_winners_bias(settings, deadline)) for settings in contenders]
        return simulated_front(scenarios, winner.qps, deadline)

    def _with_winners_bias(self, settings: Settings, deadline: float) -> Scenario:
        trial = self._context.study.trial_of(self._winner.settings)
        return self._simulator.scenario(settings, trial=trial, deadline=deadline)

    def _curve(self, settings: Settings, length_factor: int, deadline: float) -> list[CurvePoint]:
        if not (self._winner.qps and self._simulator.calibration(settings)):
            return []
        scenario = self._simulator.scenario(settings, seed_offset=FINAL_SEED_OFFSET, length_factor=length_factor)
        points = []
        for load in _CURVE_LOADS:
            if time.monotonic() >= deadline:
                break
            qps = load * self._winner.qps
            points.append(CurvePoint(qps, Probe.of(qps, scenario.run(qps), self._context.recipe.slos).measured_s))
        return points
