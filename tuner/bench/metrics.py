"""From the times of single requests to statistics."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from tune.tuner.bench.client import Result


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
    gaps = [later - earlier for earlier, later in itertools.pairwise(result.chunks)]
    return [max(gaps)] if gaps and metric == "max_itl" else gaps


def rank_of(percentile: float, count: int) -> int:
    """Returns how many of `count` samples lie at or below a percentile."""
    return math.ceil(round(percentile * count / 100, 6))


def needed_for(percentile: float | None) -> int:
    """Returns the fewest samples in which a percentile is more than the highest one."""
    return math.ceil(round(100 / (100 - percentile), 6)) if percentile and percentile < 100 else 1


def percentile_of(samples: Sequence[float], percentile: float | None) -> float:
    """Returns the mean, or a percentile by nearest rank. It is NaN without samples."""
    if not samples:
        return math.nan
    return statistics.fmean(samples) if percentile is None else sorted(samples)[rank_of(percentile, len(samples)) - 1]


def statistic(results: Sequence[Result], metric: str, percentile: float | None) -> float:
    return percentile_of([sample for result in results for sample in latencies(result, metric)], percentile)


def queue_keeps_growing(results: Sequence[Result]) -> bool:
    """Says whether the requests in progress rose through all four quarters of the sending, by more than noise."""
    due, ended = np.sort([r.due for r in results]), np.sort([r.ended for r in results])
    moments = np.linspace(due[0], due[-1], 200)
    backlog = np.searchsorted(due, moments, "right") - np.searchsorted(ended, moments, "right")
    quarters = backlog.reshape(4, -1).mean(axis=1)
    # The first quarter also rises as an empty server fills, so growth is measured from the second.
    growth = quarters[3] - quarters[1]
    if not ((np.diff(quarters) > 0).all() and growth > max(3, 0.03 * len(results), 2 * math.sqrt(quarters[1]))):
        return False
    # They also rise for as long as one request takes, which in a short run is all of it. In a queue, latency rises too.
    size = -(-len(results) // 4)
    first, *later = (statistic(results[i : i + size], "e2e", 50) for i in range(0, len(results), size))
    return max(later) > 1.25 * first


def round_down(qps: float) -> float:
    """Keeps two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(qps)) - 1)
    return float(f"{math.floor(qps / unit + 1e-9) * unit:.2g}")
