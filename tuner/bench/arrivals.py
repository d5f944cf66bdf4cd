"""When requests are due."""

import math

import numpy as np

from tune.engine.errors import ConfigError

MAX_REQUESTS = 1_000_000


def arrival_times(qps: float, burstiness: float, count: int, seed: int) -> list[float]:
    """Returns seconds from the start, with Gamma gaps of mean 1 / qps. The first is due at once."""
    if count > MAX_REQUESTS:
        raise ConfigError(f"that would be {count} requests, and a run sends at most {MAX_REQUESTS}")
    gaps = np.random.default_rng(seed).gamma(burstiness, 1 / burstiness, count - 1) / qps
    return [0.0, *gaps.cumsum().tolist()]


def arrivals_within(qps: float, burstiness: float, duration_s: float, seed: int) -> list[float]:
    """Returns the arrivals of the same process that fall within a time."""
    count = math.ceil(qps * duration_s) + 1
    while (times := arrival_times(qps, burstiness, count, seed))[-1] < duration_s:
        count += count // 8 + 8
    return [time for time in times if time < duration_s]
