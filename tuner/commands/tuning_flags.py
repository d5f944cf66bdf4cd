"""Reads and checks `--slo`, `--qps`, `--budget` and `--max-loss`, the flags of the commands that tune."""

import re
from collections.abc import Sequence

from tune.engine.errors import ConfigError
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import check_measurable, flag_seconds, parse_flags

MAX_QPS = 100_000
_SHORTEST_BUDGET_S = 10
_LONGEST_BUDGET_S = 7 * 86400


def with_slos(recipe: Recipe, flags: Sequence[str], required: bool = False) -> Recipe:
    """Returns the recipe with the `--slo` flags, if there are any, in place of its own SLOs."""
    given = parse_flags(flags)
    if given:
        recipe = recipe.model_copy(update={"slo": given})
    if required and not recipe.slo:
        raise ConfigError("this needs a target, such as --slo p99_e2e=500ms, or `slo` in the recipe")
    check_measurable((slo.metric for slo in recipe.slos), recipe.workload)
    for slo in recipe.slos:
        if slo.metric in ("itl", "tpot") and recipe.workload.output_len < 2:
            raise ConfigError(f"{slo.name} needs a workload.output_len of at least 2")
    return recipe


def check_rate(qps: float | None) -> None:
    if qps is not None and not 0.001 <= qps <= MAX_QPS:
        raise ConfigError(f"--qps must lie between 0.001 and {MAX_QPS:,}, got {qps:g}")


def read_budget_s(flag: str) -> float:
    seconds = flag_seconds("--budget", flag)
    if not _SHORTEST_BUDGET_S <= seconds <= _LONGEST_BUDGET_S:
        raise ConfigError(f"--budget {flag}: expected between {_SHORTEST_BUDGET_S}s and {_LONGEST_BUDGET_S // 3600}h")
    return seconds


def read_max_loss(flag: str, recipe: Recipe) -> float:
    """Returns a share. A bare number is refused, since 0.5 could mean 50% or half a percent."""
    percent = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]+)?|\.[0-9]+) *%", flag.strip())
    if not percent:
        raise ConfigError(f"--max-loss {flag}: expected a rise in perplexity in percent, such as 1%")
    if recipe.external:
        raise ConfigError("--max-loss chooses the formats of tune's own engine, and this recipe runs another server")
    if not recipe.workload.generates:
        raise ConfigError(
            "--max-loss is a rise in perplexity, which only a model that generates has. "
            "To let a smaller format win, list it: search.space.model.quantization=[none,int8]"
        )
    if recipe.model.load_format == "dummy":
        raise ConfigError("--max-loss needs the model's real weights, and model.load_format is dummy")
    return float(percent[1]) / 100
