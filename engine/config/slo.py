"""SLOs as they are written, such as p99_e2e=500ms, and the limits that they set on a single request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from tune.engine.config.knobs import nearest, parse_duration_s

METRICS = ("ttft", "tpot", "itl", "e2e")
PERCENTILES = {"mean": None, "p50": 50.0, "p90": 90.0, "p95": 95.0, "p99": 99.0, "p99.9": 99.9}
SLO_NAMES = [f"{stat}_{metric}" for stat in PERCENTILES for metric in METRICS]


@dataclass(frozen=True)
class Slo:
    """A service level objective: a limit on the mean, or on a percentile, of one latency metric."""

    name: str
    metric: str
    percentile: float | None  # None is the mean
    limit_s: float

    @classmethod
    def parse(cls, name: str, limit: str) -> Self:
        if name not in SLO_NAMES:
            guess = nearest(name, SLO_NAMES)
            hint = f"did you mean {guess}? " if guess else ""
            raise ValueError(
                f"unknown SLO {name}; {hint}"
                f"An SLO is one of {', '.join(PERCENTILES)}, an underscore, and one of {', '.join(METRICS)}"
            )
        stat, metric = name.split("_")
        return cls(name=name, metric=metric, percentile=PERCENTILES[stat], limit_s=parse_duration_s(limit))

    @property
    def allowed_share(self) -> float | None:
        """The share of samples that may exceed the limit, such as 0.01 for p99. A mean has none."""
        return None if self.percentile is None else round(1 - self.percentile / 100, 6)

    def __str__(self) -> str:
        return f"{self.name} ≤ {self.limit_s * 1e3:g} ms"


class LatencyLimits(NamedTuple):
    """The tightest limit that any SLO sets on each metric."""

    ttft_s: float
    tpot_s: float
    itl_s: float
    e2e_s: float
    quantile: float  # the largest share of samples that an SLO wants within its limit; a mean counts as a median

    @classmethod
    def of(cls, slos: Sequence[Slo]) -> "LatencyLimits":
        limits_s = dict.fromkeys(METRICS, math.inf)
        for slo in slos:
            limits_s[slo.metric] = min(limits_s[slo.metric], slo.limit_s)
        return cls(
            ttft_s=limits_s["ttft"],
            tpot_s=limits_s["tpot"],
            itl_s=limits_s["itl"],
            e2e_s=limits_s["e2e"],
            quantile=max((slo.percentile or 50 for slo in slos), default=50) / 100,
        )

    @property
    def first_token_s(self) -> float:
        """The longest that a request may wait for its first token, if that is also its last."""
        return min(self.ttft_s, self.e2e_s)
