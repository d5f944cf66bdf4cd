"""Latency targets as they are written: p99_e2e=500ms."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import AfterValidator

from tune.engine.errors import ConfigError
from tune.engine.knobs import nearest

METRICS = ("ttft", "tpot", "itl", "e2e")
PERCENTILES = {"mean": None, "p50": 50.0, "p90": 90.0, "p95": 95.0, "p99": 99.0, "p99.9": 99.9}
SLO_NAMES = [f"{stat}_{metric}" for stat in PERCENTILES for metric in METRICS]
_SECONDS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def parse_duration_s(text: str) -> float:
    """A bare number is refused, since it could mean seconds or milliseconds."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+) *([a-z]+)", text.strip())
    if not match or match[2] not in _SECONDS or float(match[1]) == 0:
        raise ValueError("expected a time with its unit, such as 500ms, 2s or 5m")
    return float(match[1]) * _SECONDS[match[2]]


def _duration(text: str) -> str:
    parse_duration_s(text)
    return text


Duration = Annotated[str, AfterValidator(_duration)]


@dataclass(frozen=True)
class Slo:
    name: str
    metric: str
    percentile: float | None  # None is the mean
    limit_s: float

    @classmethod
    def parse(cls, name: str, limit: str) -> Self:
        if name not in SLO_NAMES:
            guess = nearest(name, SLO_NAMES)
            raise ValueError(
                f"unknown SLO {name}; "
                + (f"did you mean {guess}? " if guess else "")
                + f"An SLO is one of {', '.join(PERCENTILES)}, an underscore, and one of {', '.join(METRICS)}"
            )
        stat, metric = name.split("_")
        return cls(name, metric, PERCENTILES[stat], parse_duration_s(limit))

    @property
    def allowed_share(self) -> float | None:
        """Of the samples, beyond the limit."""
        return None if self.percentile is None else round(1 - self.percentile / 100, 6)

    def __str__(self) -> str:
        return f"{self.name} ≤ {self.limit_s * 1e3:g} ms"


def flag_seconds(flag: str, text: str) -> float:
    try:
        return parse_duration_s(text)
    except ValueError as error:
        raise ConfigError(f"{flag} {text}: {error}") from None


def format_duration(seconds: float) -> str:
    """Rounds up, to something that parse_duration_s reads."""
    if seconds < 120:
        return f"{math.ceil(seconds)}s"
    return f"{math.ceil(seconds / 60)}m" if seconds < 7200 else f"{math.ceil(seconds / 360) / 10:g}h"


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
