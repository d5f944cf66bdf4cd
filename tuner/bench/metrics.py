"""From the times of single requests to the figures of a run."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tune.tuner.bench.client import Result
from tune.tuner.recipe.slo import METRICS, Slo

_FORMAT_VERSION = 1
# A client whose sends are later than this, at the 99th percentile, has not delivered the load.
MAX_SEND_LAG_S = 0.05
STATS = {"mean": None, "median": 50.0, "p90": 90.0, "p99": 99.0}


def latencies(result: Result, metric: str) -> list[float]:
    """Returns a request's samples of a metric, timed from when it was due. A failure is infinitely late."""
    if result.error:
        return [math.inf]
    first = result.chunks[0]
    match metric:
        case "ttft":
            return [first - result.due]
        case "e2e":
            return [result.ended - result.due]
        case "tpot":
            return [(result.ended - first) / (result.output_tokens - 1)] if result.output_tokens > 1 else []
    return [later - earlier for earlier, later in itertools.pairwise(result.chunks)]


def rank_of(percentile: float, count: int) -> int:
    """Returns how many of `count` samples lie at or below a percentile."""
    return math.ceil(round(percentile * count / 100, 6))


def statistic(results: Sequence[Result], metric: str, percentile: float | None) -> float:
    """Returns the mean, or a percentile by nearest rank. It is NaN without samples."""
    samples = sorted(sample for result in results for sample in latencies(result, metric))
    if not samples:
        return math.nan
    return statistics.fmean(samples) if percentile is None else samples[rank_of(percentile, len(samples)) - 1]


def queue_keeps_growing(results: Sequence[Result]) -> bool:
    """Says whether the requests in progress rose through all four quarters of the sending, by more than noise."""
    due, ended = np.sort([r.due for r in results]), np.sort([r.ended for r in results])
    moments = np.linspace(due[0], due[-1], 200)
    backlog = np.searchsorted(due, moments, "right") - np.searchsorted(ended, moments, "right")
    quarters = backlog.reshape(4, -1).mean(axis=1)
    # The first quarter also rises as an empty server fills, so growth is measured from the second.
    growth = quarters[3] - quarters[1]
    return bool((np.diff(quarters) > 0).all() and growth > max(3, 0.03 * len(results), 2 * math.sqrt(quarters[1])))


@dataclass(frozen=True)
class Summary:
    duration_s: float
    completed: int
    failures: dict[str, int]
    offered_qps: float  # of the arrivals that were drawn; infinite if all came at once
    send_lag_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    latency_s: dict[str, dict[str, float]]  # by metric, then by STATS
    overloaded: bool
    slo_s: dict[str, float]  # what was measured for each SLO, by its name

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def served_qps(self) -> float:
        return self.completed / self.duration_s

    @property
    def suggested_qps(self) -> float | None:
        """A rate with enough headroom below what was served to keep the queue short."""
        return round_down(0.7 * self.served_qps) if self.overloaded and self.completed else None

    @property
    def valid(self) -> bool:
        return self.send_lag_s <= MAX_SEND_LAG_S or math.isinf(self.offered_qps)

    def to_json(self) -> dict[str, Any]:
        """Uses the keys of `vllm bench serve` where it has one. What is not finite is written as null."""
        return {
            "version": _FORMAT_VERSION,
            "duration": self.duration_s,
            "completed": self.completed,
            "failed": self.failed,
            "failures": self.failures,
            "offered_request_rate": self.offered_qps,
            "request_throughput": self.served_qps,
            "output_throughput": self.output_tokens / self.duration_s,
            "total_token_throughput": (self.input_tokens + self.output_tokens) / self.duration_s,
            "total_input_tokens": self.input_tokens,
            "total_output_tokens": self.output_tokens,
            "total_cached_tokens": self.cached_tokens,
            "overloaded": self.overloaded,
            "suggested_qps": self.suggested_qps,
            "p99_send_lag_ms": self.send_lag_s * 1e3,
            "valid": self.valid,
            "slo_measured_ms": {name: value * 1e3 for name, value in self.slo_s.items()},
        } | {
            f"{stat}_{'e2el' if metric == 'e2e' else metric}_ms": value * 1e3
            for metric, values in self.latency_s.items()
            for stat, value in values.items()
        }


def round_down(qps: float) -> float:
    """Keeps two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(qps)) - 1)
    return float(f"{math.floor(qps / unit + 1e-9) * unit:.2g}")


def summarize(results: Sequence[Result], slos: Sequence[Slo] = ()) -> Summary:
    done = [result for result in results if not result.error]
    sending_s = results[-1].due - results[0].due
    lags = sorted(result.sent - result.due for result in results)
    return Summary(
        duration_s=max(result.ended for result in results) - results[0].due,
        completed=len(done),
        failures=dict(Counter(result.error for result in results if result.error).most_common()),
        offered_qps=(len(results) - 1) / sending_s if sending_s else math.inf,
        send_lag_s=lags[rank_of(99, len(lags)) - 1],
        input_tokens=sum(result.input_tokens for result in done),
        output_tokens=sum(result.output_tokens for result in done),
        cached_tokens=sum(result.cached_tokens for result in done),
        latency_s={metric: {stat: statistic(results, metric, p) for stat, p in STATS.items()} for metric in METRICS},
        overloaded=queue_keeps_growing(results),
        slo_s={slo.name: statistic(results, slo.metric, slo.percentile) for slo in slos},
    )
