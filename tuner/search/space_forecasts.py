"""Forecasts for any settings of a space, from one calibration for each build.

A build is the values of the knobs that change the time of a step, such as threads and quantization.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from tune.engine.errors import ConfigError, EngineError
from tune.engine.protocol import TimedStep
from tune.tuner.search.method import Context
from tune.tuner.search.space import Settings
from tune.tuner.search.study import Proposal, Trial
from tune.tuner.simulate import calibration as stored
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.forecast import FEWEST, Forecast, affordable_count
from tune.tuner.simulate.simulator import is_simulated
from tune.tuner.simulate.step_timing import calibrate
from tune.tuner.trial.idle_latency import REFUSE_WITHIN_S, IdleLatency, OutOfReach, undisturbed_floor

_CALIBRATION_SHARE, _SHORTEST_S, _LONGEST_S = 0.05, 2.0, 15.0
_STEPS_IN_A_CALIBRATION = 100  # a slow model gets longer, to show about this many
# The time for one simulated run of the screening.
_RUN_SHARE, _LONGEST_RUN_S = 1 / 3000, 0.2


class _Build(Struct, frozen=True):
    floor: IdleLatency | None = None  # None if it did not start
    calibration: Calibration | None = None  # None if it misses an SLO when idle
    steps: list[TimedStep] = []


class Predictor:
    def __init__(self, context: Context) -> None:
        self._c, self._start = context, time.monotonic()
        self._builds = context.study.recall("builds", dict[str, _Build]) or {}
        self._corrected: dict[str, Calibration] = {}
        self._count = context.study.recall("requests in a simulation", int)
        self._biases: list[tuple[Settings, dict[str, float]]] = []
        self.calibration_s = min(max(_CALIBRATION_SHARE * context.budget_s, _SHORTEST_S), _LONGEST_S)

    def require_a_floor(self, deadline: float) -> None:
        """Calibrates the recipe's build. If that misses an SLO when idle, others get a chance, for a short while."""
        c = self._c
        for settings in [c.space.own, *self.other_builds(c.space.nearest_own)]:
            spent_s = time.monotonic() - self._start - c.stage.lost_s
            if settings is not c.space.own and spent_s + c.stage.startup_s > REFUSE_WITHIN_S:
                break
            if self.calibrate(settings, deadline):
                return
        raise OutOfReach.with_best_of([each.floor for each in self._builds.values() if each.floor], c.recipe.slos)

    def other_builds(self, settings: Settings) -> Iterator[Settings]:
        yield settings
        for name, values in self._c.space.choices.items():
            yield from (settings | {name: value} for value in values if not is_simulated(name))

    def is_same_build(self, a: Settings, b: Settings) -> bool:
        return _key(a) == _key(b)

    def is_calibrated(self, settings: Settings) -> bool:
        return _key(settings) in self._builds

    def calibration(self, settings: Settings) -> Calibration | None:
        return self._corrected.get(_key(settings)) or self._builds.get(_key(settings), _Build()).calibration

    def calibrate(self, settings: Settings, deadline: float) -> Calibration | None:
        """A build that does not start is a failed trial, unless it is the recipe's own."""
        c = self._c
        if not self.is_calibrated(settings):
            plain = settings | {name: value for name, value in c.space.own.items() if is_simulated(name)}
            try:
                self._builds[_key(settings)] = self._measure(plain, deadline)
            except (ConfigError, EngineError) as error:
                if plain == c.space.own:
                    raise
                self._builds[_key(settings)] = _Build()
                c.study.tell(Proposal(plain), 0.0, trial := Trial(plain, error=str(error)))
                c.observer.tried(len(c.study.trials), trial, c.space.changes(plain))
            c.study.note("builds", self._builds)
        return self.calibration(settings)

    def correct(self, trials: Sequence[Trial]) -> None:
        """Fits each build again, to its steps in all trials. So all its settings are compared at one speed."""
        self._biases = [(trial.settings, trial.bias) for trial in trials]
        for key, build in self._builds.items():
            mine = [trial for trial in trials if trial.steps and _key(trial.settings) == key]
            if build.calibration and mine:
                self._corrected[key] = build.calibration.refitted([build.steps, *(trial.steps for trial in mine)])
                stored.store(self._c.recipe.changed(mine[0].settings), self._corrected[key])

    def forecast(
        self,
        settings: Settings,
        seed: int = 0,
        effort: int = 1,
        bias: Mapping[str, float] | None = None,
        deadline: float = math.inf,
    ) -> Forecast:
        """`effort` multiplies the number of requests. An uncalibrated build is stood in for by the first."""
        c = self._c
        calibration = self.calibration(settings) or next(b.calibration for b in self._builds.values() if b.calibration)
        bias = bias or next((bias for tried, bias in self._biases if tried == settings), {})
        count = max(FEWEST, effort * (self._count or 0))
        return Forecast(calibration, c.recipe.changed(settings), c.traffic, count, c.seed + seed, bias, deadline)

    def capacity(self, settings: Settings, guess: float, seed: int = 0, deadline: float = math.inf) -> float:
        return (
            self.forecast(settings, seed, deadline=deadline).capacity(guess=guess)
            if self.calibration(settings)
            else 0.0
        )

    def _measure(self, settings: Settings, deadline: float) -> _Build:
        c = self._c
        server, limits = c.stage.serve(settings), c.stage.widest_limits()
        assert server.engine
        server.engine.set_limits(limits)
        floor = undisturbed_floor(c.stage, server, c.traffic, c.recipe.slos, deadline)
        if floor.missed:
            return _Build(floor)
        step_s = min((step.seconds for step in server.take_timings()), default=0.0)
        duration_s = max(self.calibration_s, min(_STEPS_IN_A_CALIBRATION * step_s, 0.15 * c.budget_s))
        server.settle(deadline)
        duration_s = max(min(duration_s, deadline - time.monotonic()), 1.0)
        calibration, steps = c.stage.undisturbed(lambda: calibrate(server, limits, duration_s))
        stored.store(c.recipe.changed(settings), calibration)
        run_s = min(_RUN_SHARE * c.budget_s, _LONGEST_RUN_S)
        self._count = self._count or affordable_count(calibration, c.recipe, c.traffic, run_s)
        c.study.note("requests in a simulation", self._count)
        return _Build(floor, calibration, steps)


def _key(settings: Settings) -> str:
    return json.dumps({name: value for name, value in settings.items() if not is_simulated(name)}, sort_keys=True)
