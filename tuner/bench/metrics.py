"""Latency metrics of single requests, and statistics over a run."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from tune.tuner.bench.client import Result

# A backlog has grown by more than noise if the growth exceeds a few requests, a share of the run's requests, and two
# standard deviations of a Poisson count.
_MIN_GROWTH_REQUESTS = 3
_MIN_GROWTH_SHARE = 0.03
_MIN_LATENCY_RATIO = 1.25  # of a later quarter's median to the first's, where requests queue


def latencies(result: Result, metric: str) -> list[float]:
    """Returns a request's samples of a metric, timed from when it was due.

    A request that failed is infinitely late in every sample that it should have had.
    """
    if result.error:
        num_gaps = result.sample.output_len - 1 if result.sample else 1
        return [math.inf] * (max(num_gaps, 1) if metric == "itl" else 1)
    first = result.chunks[0]
    match metric:
        case "ttft":
            return [first - result.due]
        case "e2e":
            return [result.ended - result.due]
        case "tpot":
            return [(result.ended - first) / (result.output_tokens - 1)] if result.output_tokens > 1 else []
    gaps = [later - earlier for earlier, later in itertools.pairwise(result.chunks)]
    if metric == "max_itl" and gaps:
        return [max(gaps)]
    return gaps


def rank_of(percentile: float, count: int) -> int:
    """Returns how many of `count` samples lie at or below a percentile."""
    return math.ceil(round(percentile * count / 100, 6))


def needed_for(percentile: float | None) -> int:
    """Returns the fewest samples for which a percentile is not simply the highest sample."""
    return math.ceil(round(100 / (100 - percentile), 6)) if percentile and percentile < 100 else 1


def percentile_of(samples: Sequence[float], percentile: float | None) -> float:
    """Returns the mean, or a percentile by nearest rank. It is NaN without samples."""
    if not samples:
        return math.nan
    return statistics.fmean(samples) if percentile is None else sorted(samples)[rank_of(percentile, len(samples)) - 1]


def statistic(results: Sequence[Result], metric: str, percentile: float | None) -> float:
    """Returns a percentile of one metric over a run, or for None its mean."""
    return percentile_of([sample for result in results for sample in latencies(result, metric)], percentile)


def queue_keeps_growing(results: Sequence[Result]) -> bool:
    """Says whether the server fell ever further behind, which means that it was overloaded.

    The backlog alone does not show that. It also rises for as long as one request takes, which in a short run is all
    of it. In a queue, latency rises too.
    """
    return _backlog_rises(results) and _latency_rises(results)


def _backlog_rises(results: Sequence[Result]) -> bool:
    """Says whether the requests in progress rose through all four quarters of the sending, by more than noise."""
    due = np.sort([result.due for result in results])
    ended = np.sort([result.ended for result in results])
    moments = np.linspace(due[0], due[-1], 200)
    backlog = np.searchsorted(due, moments, "right") - np.searchsorted(ended, moments, "right")
    quarters = backlog.reshape(4, -1).mean(axis=1)
    if not (np.diff(quarters) > 0).all():
        return False
    # The first quarter also rises as an empty server fills, so growth is measured from the second.
    growth = quarters[3] - quarters[1]
    noise = max(_MIN_GROWTH_REQUESTS, _MIN_GROWTH_SHARE * len(results), 2 * math.sqrt(quarters[1]))
    return bool(growth > noise)


def _latency_rises(results: Sequence[Result]) -> bool:
    quarter = math.ceil(len(results) / 4)
    first_s, *later_s = (statistic(results[i : i + quarter], "e2e", 50) for i in range(0, len(results), quarter))
    return max(later_s) > _MIN_LATENCY_RATIO * first_s


def round_down(qps: float, digits: int = 2) -> float:
    """Rounds a rate down to so many significant digits."""
    unit = 10.0 ** (math.floor(math.log10(qps)) + 1 - digits)
    return float(f"{math.floor(qps / unit + 1e-9) * unit:.{digits}g}")
