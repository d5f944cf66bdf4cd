"""One short run against a server: does it meet the SLOs at this rate?"""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from tune.engine.config.slo import Slo
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import UNFINISHED, Schedule
from tune.tuner.bench.metrics import latencies, queue_keeps_growing, rank_of, statistic
from tune.tuner.trial.server_under_test import ServerUnderTest
from tune.tuner.workload.conversations import thinking_at_most
from tune.tuner.workload.sample import Sample
from tune.tuner.workload.traffic import MISSING_IN_AN_ESTIMATE, LeadIn, Traffic

MIN_PROBE_REQUESTS = 10
_LEAD_IN_SHARE = 0.1  # of a probe's time


class Probe(Struct, frozen=True, kw_only=True):
    """The latencies of one short run at one rate. Its fields are stored in studies, and are keys of a search's JSON."""

    qps: float
    requests: int  # how many the figures rest on
    measured_s: dict[str, float]  # by SLO name
    strain: float  # the highest ratio of a measured latency to its limit; above 1, an SLO is missed
    met: bool  # within all limits, with no failed request and no growing queue
    stopped_early: bool = False

    @classmethod
    def of(cls, qps: float, results: Sequence[Result], slos: Sequence[Slo], stopped_early: bool = False) -> Self:
        measured_s = {slo.name: statistic(results, slo.metric, slo.percentile) for slo in slos}
        # A metric has no samples when all of a request's tokens came in one chunk.
        strain = max(0.0 if math.isnan(measured_s[slo.name]) else measured_s[slo.name] / slo.limit_s for slo in slos)
        is_steady = not any(map(_has_failed, results)) and not queue_keeps_growing(results)
        return cls(
            qps=qps,
            requests=len(results),
            measured_s=measured_s,
            strain=strain,
            met=strain <= 1 and is_steady and not stopped_early,
            stopped_early=stopped_early,
        )


def _has_failed(result: Result) -> bool:
    """A request that was shed is only late, which an SLO allows for a few."""
    return bool(result.error) and not result.was_shed


class _ErrorBudget:
    """What a run of known requests may still spend and meet its SLOs: late samples, or for a mean, seconds."""

    def __init__(self, slos: Sequence[Slo], samples: Sequence[Sample]) -> None:
        self.is_exceeded = False
        self._left: dict[Slo, float] = {}
        for slo in slos:
            num_values = sum(sample.output_len - 1 if slo.metric == "itl" else 1 for sample in samples)
            if slo.percentile is None:
                self._left[slo] = num_values * slo.limit_s
            else:
                self._left[slo] = num_values - rank_of(slo.percentile, num_values)

    def spend(self, result: Result) -> bool:
        """Charges a request that has ended. Returns whether the run can no longer pass."""
        for slo in self._left:
            values = latencies(result, slo.metric)
            self._left[slo] -= sum(values) if slo.percentile is None else sum(value > slo.limit_s for value in values)
        if _has_failed(result) or min(self._left.values()) < 0:
            self.is_exceeded = True
        return self.is_exceeded


def run_probe(
    server: ServerUnderTest,
    traffic: Traffic,
    slos: Sequence[Slo],
    *,
    qps: float,
    duration_s: float,
    seed: int,
    deadline: float,
) -> tuple[Probe, list[Result]] | None:
    """Sends traffic at a rate, and stops as soon as the run cannot pass.

    Returns None if the deadline comes before the answer is known.
    """
    count = max(MIN_PROBE_REQUESTS, round(qps * duration_s))
    arrivals = traffic.arrivals(qps, count, seed)
    # With their real pauses, a short run of conversations would have first turns only, and a fraction of the rate.
    think_s = _LEAD_IN_SHARE * duration_s / max(LeadIn(traffic, MISSING_IN_AN_ESTIMATE).last_turn, 1)
    samples = [thinking_at_most(each, think_s) for each in itertools.islice(traffic.samples(seed), len(arrivals))]
    spare_s = deadline - time.monotonic() - arrivals[-1]
    if spare_s <= 0:
        return None
    error_budget = _ErrorBudget(slos, [turn for sample in samples for turn in sample.turns])
    drain_s = request_timeout_s(slos, samples)
    results = server.run(
        Schedule(samples=samples, arrivals=arrivals, drain_s=min(drain_s, spare_s)), error_budget.spend
    )
    server.check()
    ended = [result for result in results if result.error != UNFINISHED]
    is_cut_short = len(ended) < max(len(results), len(arrivals))
    if error_budget.is_exceeded:
        return Probe.of(qps, ended, slos, stopped_early=is_cut_short), results
    if is_cut_short and spare_s < drain_s:
        return None
    return Probe.of(qps, results, slos), results


def request_timeout_s(slos: Sequence[Slo], samples: Sequence[Sample]) -> float:
    """Returns how long a request may take before it counts as failed: far beyond all limits, and a slow decode."""
    tokens = max(turn.output_len for sample in samples for turn in sample.turns)
    allowed_s = max(slo.limit_s * (tokens if slo.metric in ("itl", "tpot") else 1) for slo in slos)
    return max(30.0, 3 * allowed_s, 2.0 * tokens)
