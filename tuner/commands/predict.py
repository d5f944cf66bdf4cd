"""`tune plan --predict`: capacity and latency from a stored calibration, with no engine running."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.bench.metrics import statistic
from tune.tuner.bench.summary import json_name
from tune.tuner.commands import exit_codes
from tune.tuner.commands.tuning_flags import check_rate, with_slos
from tune.tuner.recipe.files import Loaded
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.prediction import prediction_sheet
from tune.tuner.report.terminal import print_json, say
from tune.tuner.search.space import Space, can_be_simulated
from tune.tuner.simulate import calibration
from tune.tuner.simulate.forecast import FEWEST, Forecast, affordable_count, exact
from tune.tuner.simulate.step_timing import calibrate as time_steps
from tune.tuner.trial import outside_load as outside
from tune.tuner.trial.outside_load import Disturbed
from tune.tuner.trial.server import TrialServer
from tune.tuner.workload import traffic
from tune.tuner.workload.dataset import Dataset

FORMAT_VERSION = 1
METRICS = ("ttft", "itl", "e2e")
_LOADS = (0.1, 0.3, 0.5, 0.7, 0.85)  # shares of the saturated rate
_CALIBRATION_S = 20.0
_RUN_S, _SOLVING_S = 0.3, 10.0


def run(loaded: Loaded, *, calibrate: bool, slo: Sequence[str], qps: float | None, json: bool) -> int:
    """Returns the exit code."""
    recipe = with_slos(loaded.recipe, slo)
    check_rate(qps)
    if not can_be_simulated(recipe):
        raise ConfigError(
            "only tune's own engine, with one worker and no speculation, can be predicted; use `tune bench sweep`"
        )
    show_recipe(loaded)
    dataset = Dataset(recipe.workload, recipe.model, say)
    if calibrate:
        say("Calibrating")
        try:
            calibrate_now(recipe, dataset, say)
        except Disturbed as error:
            say(f"Inconclusive: no calibration was stored, since {error}.", "yellow")
            return exit_codes.INCONCLUSIVE
    result = predict(recipe, dataset, qps)
    if json:
        print_json(result)
    else:
        prediction_sheet(recipe, result).print()
    return exit_codes.DONE


def calibrate_now(recipe: Recipe, dataset: Dataset, note: Callable[[str], None]) -> None:
    """Raises Disturbed, and stores nothing, if other programs leave it no quiet."""
    outside.refuse_beside_busy_deployments()
    space = Space.of(recipe)
    with closing(TrialServer(recipe, dataset, space, note=note)) as stage:
        server = stage.serve(space.own)
        made, _ = stage.undisturbed(lambda: time_steps(server, stage.widest_limits(), _CALIBRATION_S))
    calibration.store(recipe, made, always=True)


def predict(recipe: Recipe, dataset: Dataset, qps: float | None = None) -> dict[str, Any]:
    if (stored := calibration.stored(recipe)) is None:
        raise ConfigError(
            "no calibration is stored for this model and these device settings on this machine. "
            "Add --calibrate, which loads the model and takes half a minute; `tune search` stores one too."
        )
    split = traffic.split(dataset, recipe.workload.burstiness, stored.info.max_model_len)
    count = max(FEWEST, affordable_count(stored, recipe, split.tuning, _RUN_S))
    forecast = Forecast(stored, recipe, split.tuning, count, deadline=time.monotonic() + _SOLVING_S)
    if not forecast.saturated_qps:
        raise ConfigError(f"no request of this workload fits with cache.memory={recipe.cache.memory}; raise it")
    capacity = forecast.capacity(exact) if recipe.slo else None
    points = []
    for rate in sorted([share * forecast.saturated_qps for share in _LOADS] + ([qps] if qps else [])):
        results = forecast.run(rate)
        figures = {
            f"{name}_{json_name(metric)}_ms": statistic(results, metric, percentile) * 1e3
            for metric in METRICS
            for name, percentile in (("median", 50), ("p99", 99))
        }
        points.append({"request_rate": rate, **figures})
    return {
        "version": FORMAT_VERSION,
        "kind": "prediction",
        "calibrated": stored.date,
        "backend": stored.info.backend,
        "simulated_requests": count,
        "saturated_qps": forecast.saturated_qps,
        "slo_qps": capacity,
        "observed_peak_qps": split.peak_qps,
        "points": points,
    }
