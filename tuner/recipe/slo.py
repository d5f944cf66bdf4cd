"""SLOs and durations as they are typed in flags."""

import math
from collections.abc import Iterable, Sequence

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.slo import Slo
from tune.engine.errors import ConfigError
from tune.tuner.recipe.schema import Workload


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


def check_measurable(metrics: Iterable[str], workload: Workload) -> None:
    """Refuses a limit on the gaps between tokens, if the workload's replies have none."""
    for metric in metrics:
        if metric in ("itl", "tpot") and not workload.generates:
            raise ConfigError(f"a request to {workload.task} is answered in one piece, so it has no {metric}; use e2e")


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
