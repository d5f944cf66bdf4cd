"""What the simulator expects of one recipe: its latency at a rate, and the highest rate within its SLOs."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies, rank_of
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import Slo
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.simulator import simulate
from tune.tuner.workload.traffic import Traffic

_LOWEST, _HIGHEST = 0.004, 0.92  # the shares of saturation between which rates are looked for
_RUNG = 1.15  # the ratio of neighbouring rates, between which the answer is interpolated
# How much of what an SLO allows beyond an idle server a certificate's rate may use.
_HEADROOM_OF_SHARE, _HEADROOM_OF_MEAN = 0.1, 0.7
_SLOWER_DAY = 1.1  # a machine drifts by more over minutes than a calibration sees in its seconds
FEWEST, _MOST = 100, 3000  # requests in a run

Measure = Callable[[Slo, np.ndarray], float]  # an SLO's figure from its sorted samples


def exact(slo: Slo, samples: np.ndarray) -> float:
    return float(samples.mean() if slo.percentile is None else samples[rank_of(slo.percentile, len(samples)) - 1])


def smoothed(slo: Slo, samples: np.ndarray) -> float:
    """Averages a high percentile with what lies just beyond it. That is steadier, and shuns the edge of a cliff."""
    if slo.allowed_share is None or slo.allowed_share > 0.05:
        return exact(slo, samples)
    first, last = (rank_of(100 * (1 - part * slo.allowed_share), len(samples)) for part in (1, 0.1))
    return float(samples[first - 1 : last].mean())


@dataclass(frozen=True)
class Forecast:
    calibration: Calibration
    recipe: Recipe
    traffic: Traffic
    count: int  # requests in a simulated run
    seed: int = 0
    bias: Mapping[str, float] = field(default_factory=dict)  # by SLO name: measured over simulated, in real runs
    deadline: float = math.inf  # beyond it, rates are no longer refined

    def run(self, qps: float, slowness: float = 1.0) -> list[Result]:
        arrivals = self.traffic.arrivals(qps, self.count, self.seed)
        return simulate(self.calibration, self.recipe, self.traffic.samples(self.seed), arrivals, self.seed, slowness)

    @functools.cached_property
    def saturated_qps(self) -> float:
        """What it gets through when requests never run out."""
        recipe = self.recipe.changed({"scheduler.max_queue": self.count})
        results = simulate(self.calibration, recipe, self.traffic.samples(self.seed), [0.0] * self.count, self.seed)
        served = [result for result in results if not result.error]
        return len(served) / max(result.ended for result in served) if served else 0.0

    def capacity(
        self, measure: Measure = smoothed, guess: float = 0.0, slowness: float = 1.0, highest: float = _HIGHEST
    ) -> float:
        """Returns the highest rate within the SLOs, or 0."""
        if not self.saturated_qps:
            return 0.0
        low, high = _LOWEST * self.saturated_qps / slowness, highest * self.saturated_qps / slowness
        return _highest_rate(
            lambda qps: self._strain(self.run(qps, slowness), measure), guess or high / 2, low, high, self.deadline
        )

    def rate_with_headroom(self, capacity: float) -> float:
        """Returns a rate at which a certificate is likely, also on another day."""
        light = _samples(self.run(capacity / 10, _SLOWER_DAY), self.recipe.slos)

        def with_headroom(slo: Slo, samples: np.ndarray) -> float:
            idle = light[slo.metric] * self.bias.get(slo.name, 1.0)
            if slo.allowed_share is None:
                floor = min(float(idle.mean()) / slo.limit_s, 1)
                return float(samples.mean()) / (floor + _HEADROOM_OF_MEAN * (1 - floor))
            floor = min(float((idle > slo.limit_s).mean()), slo.allowed_share)
            share = floor + _HEADROOM_OF_SHARE * (slo.allowed_share - floor)
            return float(samples[rank_of(100 * (1 - share), len(samples)) - 1])

        rate = self.capacity(with_headroom, 0.7 * capacity, _SLOWER_DAY, highest=0.85)
        return min(max(rate, 0.15 * capacity), 0.9 * capacity)

    def _strain(self, results: Sequence[Result], measure: Measure) -> float:
        samples = _samples(results, self.recipe.slos)
        return max(
            measure(slo, samples[slo.metric]) * self.bias.get(slo.name, 1.0) / slo.limit_s for slo in self.recipe.slos
        )


def affordable_count(calibration: Calibration, recipe: Recipe, traffic: Traffic, run_s: float) -> int:
    """Returns how many requests can be simulated in about that time. A run needs FEWEST all the same."""
    trial = Forecast(calibration, recipe, traffic, FEWEST // 2)
    qps, start = trial.saturated_qps / 4, time.perf_counter()
    trial.run(qps or 1)
    return round(min(max(run_s / (time.perf_counter() - start) * trial.count, 1), _MOST))


def _samples(results: Sequence[Result], slos: Sequence[Slo]) -> dict[str, np.ndarray]:
    def of(metric: str) -> list[float]:
        return list(itertools.chain.from_iterable(latencies(result, metric) for result in results)) or [0.0]

    return {metric: np.sort(of(metric)) for metric in {slo.metric for slo in slos}}


def _highest_rate(
    strain_at: Callable[[float], float], guess: float, lowest: float, highest: float, deadline: float
) -> float:
    """Strides away from the guess until the limit is crossed, and then halves the bracket.

    Rates lie on one grid, so that settings which behave alike come out equal, whatever the guess.
    """
    bottom, top, rung = (
        math.floor(math.log(qps, _RUNG)) for qps in (lowest, highest, min(max(guess, lowest), highest))
    )
    top, stride, strains = top + 1, 1, dict[int, float]()

    def point(rung: int) -> tuple[float, float]:
        return min(_RUNG**rung, highest), strains.get(rung, 0.0)

    while True:
        strain = strains[rung] = strain_at(point(rung)[0])
        met = max((each for each in strains if strains[each] <= 1), default=None)
        missed = min((each for each in strains if strains[each] > 1), default=None)
        out_of_time = time.monotonic() > deadline
        if met is not None and missed is not None:
            if missed - met == 1 or out_of_time:
                return interpolated(point(met), point(missed))
            rung = (met + missed) // 2
        elif missed is None:
            if rung >= top or out_of_time:
                return point(rung)[0]
            rung, stride = min(rung + stride, top), 2 * stride
        elif rung <= bottom or out_of_time:
            return 0.0 if rung <= bottom else point(rung)[0] / min(strain, 2)
        else:
            rung, stride = max(rung - max(stride, int(math.log(min(strain, 4), _RUNG))), bottom), 2 * stride


def interpolated(met: tuple[float, float], missed: tuple[float, float]) -> float:
    """Returns where the strain reaches 1, between two pairs of a rate and its strain."""
    below, above = -math.log(max(met[1], 1e-9)), math.log(max(missed[1], 1 + 1e-9))
    return float(met[0] * (missed[0] / met[0]) ** (below / (below + above)))
