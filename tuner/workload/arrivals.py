"""The arrival times of requests at a given rate."""

from collections.abc import Sequence

import numpy as np

from tune.engine.errors import ConfigError
from tune.tuner.workload.sample import Sample

MAX_REQUESTS = 1_000_000


def arrival_times(qps: float, burstiness: float, count: int, seed: int) -> list[float]:
    """Returns `count` arrivals in seconds from the start, with Gamma-distributed gaps. The first is due at once.

    The gaps are scaled to average exactly 1 / qps, so that no seed sends a lighter load than was asked for.
    """
    if count > MAX_REQUESTS:
        raise ConfigError(f"that would be more than {MAX_REQUESTS} requests, the most that a run sends")
    gaps = np.random.default_rng(seed).gamma(burstiness, 1, count - 1).clip(min=1e-300)
    return [0.0, *(gaps.cumsum() / gaps.sum() * (count - 1) / qps).tolist()]


def arrivals_within(qps: float, burstiness: float, duration_s: float, seed: int) -> list[float]:
    """Returns as many arrivals as fit a duration, and at least one."""
    count = round(min(qps * duration_s, MAX_REQUESTS + 1))  # the product may be infinite, which round() refuses
    return arrival_times(qps, burstiness, max(1, count), seed)


def conversation_rate(qps: float, conversations: Sequence[Sample]) -> float:
    """Returns the rate at which these conversations must begin for their requests to come at `qps`."""
    return qps * (len(conversations) / sum(len(each.turns) for each in conversations))
