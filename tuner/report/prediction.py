"""The table of `tune plan --predict`."""

from typing import Any

from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds


def prediction_sheet(recipe: Recipe, prediction: dict[str, Any]) -> Sheet:
    def rate(qps: float) -> str:
        peak = prediction["observed_peak_qps"]
        return f"{qps:.3g} requests/s" + (f", {qps / peak:.3g}× the trace's peak" if peak else "")

    facts = {"Saturated": f"at {rate(prediction['saturated_qps'])}"}
    if (qps := prediction["slo_qps"]) is not None:
        slos = " and ".join(map(str, recipe.slos))
        facts["Capacity"] = f"{rate(qps)}, with {slos}" if qps else f"no rate meets {slos}"
    keys = list(prediction["points"][0])[1:]
    header = [key.removesuffix("_ms").replace("median", "p50").replace("e2el", "e2e") for key in keys]
    rows = [[f"{p['request_rate']:.3g}", *(milliseconds(p[key] / 1e3) for key in keys)] for p in prediction["points"]]
    note = (
        f"Times are in ms. Each row simulates {prediction['simulated_requests']:,} requests, with the calibration of "
        f"{prediction['calibrated']} ({prediction['backend']}). `tune verify` tests a rate for real."
    )
    return Sheet("Prediction", facts=facts, table=[["requests/s", *header], *rows], notes=[note])
