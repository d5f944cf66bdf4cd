"""One short run against a server: does it meet the SLOs at this rate?"""

import itertools
import math
import time
from collections.abc import Sequence

from msgspec import Struct

from tune.tuner.bench.client import Result
from tune.tuner.bench.load import UNFINISHED, Schedule
from tune.tuner.bench.metrics import latencies, queue_keeps_growing, rank_of, statistic
from tune.tuner.recipe.slo import Slo
from tune.tuner.trial.server import Server
from tune.tuner.workload.sample import Sample
from tune.tuner.workload.traffic import Traffic

MIN_REQUESTS = 10


class Probe(Struct, frozen=True):
    qps: float
    requests: int  # that the figures rest on
    measured_s: dict[str, float]  # by SLO name
    strain: float  # the highest ratio of a measured figure to its limit
    met: bool
    stopped_early: bool = False

    @classmethod
    def of(cls, qps: float, results: Sequence[Result], slos: Sequence[Slo], stopped_early: bool = False) -> "Probe":
        measured = {slo.name: statistic(results, slo.metric, slo.percentile) for slo in slos}
        # A metric has no samples when all of a request's tokens came in one chunk.
        strain = max(0.0 if math.isnan(measured[slo.name]) else measured[slo.name] / slo.limit_s for slo in slos)
        steady = not any(result.error for result in results) and not queue_keeps_growing(results)
        return cls(qps, len(results), measured, strain, strain <= 1 and steady and not stopped_early, stopped_early)


class _Allowance:
    """Counts down what a run of known requests may spend: late samples, or for a mean their time."""

    def __init__(self, slos: Sequence[Slo], samples: Sequence[Sample]) -> None:
        self.exceeded = False
        self._left: dict[Slo, float] = {}
        for slo in slos:
            size = sum(sample.output_len - 1 if slo.metric == "itl" else 1 for sample in samples)
            self._left[slo] = size * slo.limit_s if slo.percentile is None else size - rank_of(slo.percentile, size)

    def spend(self, result: Result) -> bool:
        for slo in self._left:
            values = latencies(result, slo.metric)
            self._left[slo] -= sum(values) if slo.percentile is None else sum(value > slo.limit_s for value in values)
        self.exceeded |= bool(result.error) or min(self._left.values()) < 0
        return self.exceeded


def probe(
    server: Server, traffic: Traffic, slos: Sequence[Slo], qps: float, duration_s: float, seed: int, deadline: float
) -> tuple[Probe, list[Result]] | None:
    """Stops as soon as the run cannot pass. Returns None if the deadline leaves no room for an answer."""
    count = max(MIN_REQUESTS, round(qps * duration_s))
    arrivals, samples = traffic.arrivals(qps, count, seed), list(itertools.islice(traffic.samples(seed), count))
    if (spare_s := deadline - time.monotonic() - arrivals[-1]) <= 0:
        return None
    allowance, drain_s = _Allowance(slos, samples), patience_s(slos, samples)
    results = server.run(Schedule(samples, arrivals, min(drain_s, spare_s)), allowance.spend)
    server.check()
    ended = [result for result in results if result.error != UNFINISHED]
    if allowance.exceeded:
        return Probe.of(qps, ended, slos, stopped_early=len(ended) < count), results
    if len(ended) < count and spare_s < drain_s:
        return None
    return Probe.of(qps, results, slos), results


def patience_s(slos: Sequence[Slo], samples: Sequence[Sample]) -> float:
    """Returns how long a request may take before it counts as failed: far beyond all limits, and a slow decode."""
    tokens = max(sample.output_len for sample in samples)
    allowed_s = max(slo.limit_s * (tokens if slo.metric in ("itl", "tpot") else 1) for slo in slos)
    return max(30.0, 3 * allowed_s, 2.0 * tokens)
