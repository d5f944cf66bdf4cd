"""The differences between two saved results, and which of them are more than noise."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tune.engine.errors import ConfigError
from tune.tuner.bench import results
from tune.tuner.bench.intervals import margin_of_difference

CONFIDENCE = 0.95
_RATE = re.compile(r"\w+_(throughput|per_second)|request_goodput")
_TIME = re.compile(r"(mean|median|p[\d.]+)_(ttft|tpot|itl|max_itl|e2el)_ms|avg_latency")
_CONDITIONS = ("model_id", "request_rate", "max_concurrency", "batch_size")


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One figure in two results, and whether it differs by more than noise."""

    figure: str
    a: float
    b: float
    low: float | None = None  # the confidence interval of b - a
    high: float | None = None
    verdict: Literal["better", "worse", "noise", "unknown"]  # of b; it is unknown without an interval


@dataclass(frozen=True)
class Comparison:
    """The differences between two results, and the reasons why they may not be comparable."""

    differences: list[Difference]
    cautions: list[str]


def compare(path_a: Path, path_b: Path) -> Comparison:
    a = results.load(path_a)
    b = results.load(path_b)
    shared = [key for key in a if key in b and (_RATE.fullmatch(key) or _TIME.fullmatch(key))]
    finite = [key for key in shared if _are_numbers([a[key], b[key]])]
    if not finite:
        raise ConfigError(f"{path_a} and {path_b} share no figure; give two serve, latency or throughput results")
    # Among so many figures one would look changed by chance, so the intervals hold all together (Bonferroni).
    num_intervals = sum(1 for key in finite if _sections(a, key) and _sections(b, key))
    confidence = 1 - (1 - CONFIDENCE) / max(1, num_intervals)
    differences = [_difference(key, a, b, confidence) for key in finite]
    differences += _infinite_latencies(shared, a, b)
    cautions = [*_differing_conditions(a, b), *_flaws(path_a, a), *_flaws(path_b, b)]
    return Comparison(differences, cautions)


def _difference(key: str, a: dict[str, Any], b: dict[str, Any], confidence: float) -> Difference:
    sections_a = _sections(a, key)
    sections_b = _sections(b, key)
    if not (sections_a and sections_b):
        return Difference(figure=key, a=a[key], b=b[key], verdict="unknown")
    change = b[key] - a[key]
    margin = margin_of_difference(sections_a, sections_b, confidence)
    higher_is_better = bool(_RATE.fullmatch(key))
    verdict: Literal["better", "worse", "noise"]
    if abs(change) <= margin:
        verdict = "noise"
    elif (change > 0) == higher_is_better:
        verdict = "better"
    else:
        verdict = "worse"
    return Difference(figure=key, a=a[key], b=b[key], low=change - margin, high=change + margin, verdict=verdict)


def _infinite_latencies(keys: list[str], a: dict[str, Any], b: dict[str, Any]) -> Iterator[Difference]:
    """Yields the latencies that failures made infinite in just one result. Those are saved as null."""
    for key in filter(_TIME.fullmatch, keys):
        if _are_numbers([a[key]]) and b[key] is None and b.get("failed"):
            yield Difference(figure=key, a=a[key], b=math.inf, verdict="worse")
        elif _are_numbers([b[key]]) and a[key] is None and a.get("failed"):
            yield Difference(figure=key, a=math.inf, b=b[key], verdict="better")


def _differing_conditions(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    of_b = _conditions(b)
    for key, value in _conditions(a).items():
        if key in of_b and of_b[key] != value:
            yield f"{key} differs: {value} and {of_b[key]}"


def _flaws(path: Path, run: dict[str, Any]) -> list[str]:
    flaws = {
        "is not valid": run.get("valid") is False,
        "had failed requests": run.get("failed"),
        "was overloaded": run.get("overloaded"),
        "was interrupted": run.get("interrupted"),
    }
    return [f"{path} {flaw}" for flaw, is_present in flaws.items() if is_present]


def _conditions(run: dict[str, Any]) -> dict[str, Any]:
    """Returns what a run measured: its model, load and workload."""
    workload = run["workload"] if isinstance(run.get("workload"), dict) else {}
    return {key: run.get(key) for key in _CONDITIONS} | {f"workload.{key}": value for key, value in workload.items()}


def _are_numbers(values: list[Any]) -> bool:
    """Says whether all are numbers that are small enough to compute with."""
    return all(type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value) for value in values)


def _sections(run: dict[str, Any], key: str) -> list[float]:
    """Returns a figure's value in each section of the run, or nothing if the result has too few."""
    values = run["sections"].get(key) if isinstance(run.get("sections"), dict) else None
    return values if isinstance(values, list) and len(values) > 1 and _are_numbers(values) else []
