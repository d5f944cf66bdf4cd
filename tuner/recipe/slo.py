"""SLOs and durations as they are written, such as p99_e2e=500ms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tune.engine.config.knobs import nearest, parse_duration_s
from tune.engine.errors import ConfigError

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


def flag_seconds(flag: str, text: str) -> float:
    """Reads a flag's duration, such as 5m. An error names the flag."""
    try:
        return parse_duration_s(text)
    except ValueError as error:
        raise ConfigError(f"{flag} {text}: {error}") from None


def format_duration(seconds: float) -> str:
    """Formats a duration as parse_duration_s reads it, rounded up."""
    if seconds < 120:
        return f"{math.ceil(seconds)}s"
    if seconds < 7200:
        return f"{math.ceil(seconds / 60)}m"
    return f"{math.ceil(seconds / 360) / 10:g}h"


def parse_flags(flags: Sequence[str]) -> dict[str, str]:
    """Returns the `--slo` flags in a recipe's form."""
    given: dict[str, str] = {}
    for flag in flags:
        name, _, limit = flag.partition("=")
        try:
            Slo.parse(name, limit)
        except ValueError as error:
            raise ConfigError(f"--slo {flag}: {error}") from None
        if given.setdefault(name, limit) != limit:
            raise ConfigError(f"--slo {name} is given twice")
    return given
