"""`tune plan --predict`: capacity and latency from a stored calibration, with no engine running."""

import time
from collections.abc import Sequence
from contextlib import closing

from tune.engine.errors import ConfigError
from tune.tuner.commands import exit_codes
from tune.tuner.commands.tuning_flags import check_rate, with_slos
from tune.tuner.recipe.files import Loaded
from tune.tuner.recipe.model_files import with_task
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.prediction import Prediction, show_prediction
from tune.tuner.report.terminal import say
from tune.tuner.search.space import Space, can_be_simulated
from tune.tuner.simulate import step_timing
from tune.tuner.simulate.calibration import load_calibration, store_calibration
from tune.tuner.simulate.scenario import MIN_SIMULATED_REQUESTS, Scenario, affordable_requests, exact_statistic
from tune.tuner.trial.outside_load import Disturbed, refuse_beside_busy_deployments
from tune.tuner.trial.server import TrialServer
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import split_traffic

_LOADS = (0.1, 0.3, 0.5, 0.7, 0.85)  # the table's rows, as shares of the saturated rate
_CALIBRATION_S = 20.0
_SIMULATION_S = 0.3  # of each run
_CAPACITY_TIMEOUT_S = 10.0


def run(loaded: Loaded, *, calibrate: bool, slo: Sequence[str], qps: float | None, json: bool) -> int:
    """Returns the exit code."""
    recipe = with_slos(with_task(loaded).recipe, slo)
    check_rate(qps)
    recipe.check_slos()
    if recipe.external or not can_be_simulated(recipe):
        raise ConfigError(
            "only tune's own engine, generating with one worker and no speculation, can be predicted; "
            "use `tune bench sweep`"
        )
    show_recipe(loaded)
    dataset = Dataset(recipe.workload, recipe.model, say)
    if calibrate:
        say("Calibrating")
        try:
            _calibrate(recipe, dataset)
        except Disturbed as error:
            say(f"Inconclusive: no calibration was stored, since {error}.", "yellow")
            return exit_codes.INCONCLUSIVE
    show_prediction(recipe, _predict(recipe, dataset, qps), json)
    return exit_codes.DONE


def _calibrate(recipe: Recipe, dataset: Dataset) -> None:
    """Starts a server and stores its calibration. Raises Disturbed if other programs leave it no quiet."""
    refuse_beside_busy_deployments()
    space = Space.of(recipe)
    with closing(TrialServer(recipe, dataset, ceilings=space.ceilings, note=say)) as trial_server:
        server = trial_server.serve(space.own)
        limits = trial_server.widest_limits()
        calibration, _ = trial_server.undisturbed(lambda: step_timing.calibrate(server, limits, _CALIBRATION_S))
    store_calibration(recipe, calibration, always=True)


def _predict(recipe: Recipe, dataset: Dataset, qps: float | None) -> Prediction:
    calibration = load_calibration(recipe)
    if calibration is None:
        raise ConfigError(
            "no calibration is stored for this model and these device settings on this machine. "
            "Add --calibrate, which loads the model and takes half a minute; `tune search` stores one too."
        )
    split = split_traffic(dataset, recipe.workload.burstiness, calibration.info.max_model_len)
    num_requests = max(MIN_SIMULATED_REQUESTS, affordable_requests(calibration, recipe, split.tuning, _SIMULATION_S))
    scenario = Scenario(
        calibration=calibration,
        recipe=recipe,
        traffic=split.tuning,
        num_requests=num_requests,
        deadline=time.monotonic() + _CAPACITY_TIMEOUT_S,
    )
    if not scenario.saturated_qps:
        raise ConfigError(f"no request of this workload fits with cache.memory={recipe.cache.memory}; raise it")
    capacity = scenario.capacity(exact_statistic) if recipe.slo else None
    rates = [load * scenario.saturated_qps for load in _LOADS]
    if qps:
        rates.append(qps)
    return Prediction(
        calibration=calibration,
        num_requests=num_requests,
        saturated_qps=scenario.saturated_qps,
        capacity_qps=capacity,
        peak_qps=split.peak_qps,
        runs=[(rate, scenario.run(rate)) for rate in sorted(rates)],
    )
