"""The result of `tune plan --predict`, as a table and as JSON."""

from dataclasses import dataclass
from typing import Any

from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import statistic
from tune.tuner.bench.summary import json_name
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds, print_json
from tune.tuner.simulate.calibration import Calibration

_FORMAT_VERSION = 1
_COLUMNS = [(metric, percentile) for metric in ("ttft", "itl", "e2e") for percentile in (50, 99)]
_JSON_PERCENTILES = {50: "median", 99: "p99"}


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the simulator expects of a recipe."""

    calibration: Calibration
    num_requests: int  # in each run
    saturated_qps: float
    capacity_qps: float | None  # None without SLOs, and 0 if no rate meets them
    peak_qps: float | None  # of a trace
    runs: list[tuple[float, list[Result]]]  # each with its rate, from low to high


def show_prediction(recipe: Recipe, prediction: Prediction, as_json: bool) -> None:
    if as_json:
        print_json(_to_json(prediction))
    else:
        _sheet(recipe, prediction).print()


def _sheet(recipe: Recipe, prediction: Prediction) -> Sheet:
    def rate(qps: float) -> str:
        peak_qps = prediction.peak_qps
        return f"{qps:.3g} requests/s" + (f", {qps / peak_qps:.3g}× the trace's peak" if peak_qps else "")

    facts = {"Saturated": f"at {rate(prediction.saturated_qps)}"}
    capacity = prediction.capacity_qps
    if capacity is not None:
        slos = " and ".join(map(str, recipe.slos))
        facts["Capacity"] = f"{rate(capacity)}, with {slos}" if capacity else f"no rate meets {slos}"
    table = [["requests/s", *(f"p{percentile}_{metric}" for metric, percentile in _COLUMNS)]]
    for qps, results in prediction.runs:
        table.append([f"{qps:.3g}", *(milliseconds(statistic(results, *column)) for column in _COLUMNS)])
    calibration = prediction.calibration
    note = (
        f"Times are in ms. Each row simulates {prediction.num_requests:,} requests, with the calibration of "
        f"{calibration.date} ({calibration.info.backend}). `tune verify` tests a rate for real."
    )
    return Sheet("Prediction", facts=facts, table=table, notes=[note])


def _to_json(prediction: Prediction) -> dict[str, Any]:
    points = []
    for qps, results in prediction.runs:
        point = {"request_rate": qps}
        for metric, percentile in _COLUMNS:
            key = f"{_JSON_PERCENTILES[percentile]}_{json_name(metric)}_ms"
            point[key] = statistic(results, metric, percentile) * 1e3
        points.append(point)
    return {
        "version": _FORMAT_VERSION,
        "kind": "prediction",
        "calibrated": prediction.calibration.date,
        "backend": prediction.calibration.info.backend,
        "simulated_requests": prediction.num_requests,
        "saturated_qps": prediction.saturated_qps,
        "slo_qps": prediction.capacity_qps,
        "observed_peak_qps": prediction.peak_qps,
        "points": points,
    }
