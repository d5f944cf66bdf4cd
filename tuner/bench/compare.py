"""`tune bench compare`: the differences between two saved results, and which of them are more than noise."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.bench import results
from tune.tuner.bench.intervals import margin_of_difference

CONFIDENCE = 0.95
_RATE = re.compile(r"\w+_(throughput|per_second)|request_goodput")
_TIME = re.compile(r"(mean|median|p[\d.]+)_(ttft|tpot|itl|max_itl|e2el)_ms|avg_latency")
_CONDITIONS = ("model_id", "request_rate", "max_concurrency", "batch_size")


@dataclass(frozen=True)
class Difference:
    figure: str
    a: float
    b: float
    low: float | None  # the interval of b - a
    high: float | None
    verdict: str  # of b: better, worse, noise, or unknown without an interval


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]
    cautions: list[str]


def compare(path_a: Path, path_b: Path) -> Comparison:
    a, b = results.load(path_a), results.load(path_b)
    figures = [key for key in a if key in b and (_RATE.fullmatch(key) or _TIME.fullmatch(key))]
    keys = [key for key in figures if _numbers([a[key], b[key]])]
    if not keys:
        raise ConfigError(f"{path_a} and {path_b} share no figure; give two serve, latency or throughput results")
    sections = {key: pair for key in keys if all(pair := (_sections(a, key), _sections(b, key)))}
    # Among so many figures one would look changed by chance, so the intervals hold all together.
    confidence = 1 - (1 - CONFIDENCE) / max(1, len(sections))
    differences = []
    for key in keys:
        change, low, high, verdict = b[key] - a[key], None, None, "unknown"
        if key in sections:
            margin = margin_of_difference(*sections[key], confidence)
            low, high, gain = change - margin, change + margin, (change > 0) == bool(_RATE.fullmatch(key))
            verdict = "noise" if abs(change) <= margin else "better" if gain else "worse"
        differences.append(Difference(key, a[key], b[key], low, high, verdict))
    for key in filter(_TIME.fullmatch, figures):  # failures make a latency infinite, which is saved as null
        if _numbers([a[key]]) and b[key] is None and b.get("failed"):
            differences.append(Difference(key, a[key], math.inf, None, None, "worse"))
        elif _numbers([b[key]]) and a[key] is None and a.get("failed"):
            differences.append(Difference(key, math.inf, b[key], None, None, "better"))

    ours, theirs = _conditions(a), _conditions(b)
    cautions = [
        f"{key} differs: {ours[key]} and {theirs[key]}" for key in ours if ours[key] != theirs.get(key, ours[key])
    ]
    for path, run in ((path_a, a), (path_b, b)):
        flaws = {"is not valid": run.get("valid") is False, "had failed requests": run.get("failed")}
        flaws |= {"was overloaded": run.get("overloaded"), "was interrupted": run.get("interrupted")}
        cautions += [f"{path} {flaw}" for flaw, present in flaws.items() if present]
    return Comparison(differences, cautions)


def _conditions(run: dict[str, Any]) -> dict[str, Any]:
    workload = run["workload"] if isinstance(run.get("workload"), dict) else {}
    return {key: run.get(key) for key in _CONDITIONS} | {f"workload.{key}": value for key, value in workload.items()}


def _numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value) for value in values)


def _sections(run: dict[str, Any], key: str) -> list[float]:
    values = run["sections"].get(key) if isinstance(run.get("sections"), dict) else None
    return values if isinstance(values, list) and len(values) > 1 and _numbers(values) else []
