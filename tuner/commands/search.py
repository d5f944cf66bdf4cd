"""`tune search`, `verify` and `plan --predict`, from their flags to their exit codes.

`start` is when the command began, on time.monotonic's clock.
"""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tune.engine.errors import ConfigError
from tune.tuner.certify import verify as verifying
from tune.tuner.commands import exit_codes
from tune.tuner.commands import predict as prediction
from tune.tuner.recipe.files import Loaded
from tune.tuner.report import search as search_report
from tune.tuner.report import verdict
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.prediction import prediction_sheet
from tune.tuner.report.progress import Progress, show_budget
from tune.tuner.report.terminal import print_json, say
from tune.tuner.search import job
from tune.tuner.search.space import can_be_simulated
from tune.tuner.trial.outside_load import Disturbed
from tune.tuner.workload.dataset import Dataset


def search(
    loaded: Loaded,
    start: float,
    *,
    slo: Sequence[str],
    qps: float | None,
    budget: str | None,
    out: Path | None,
    report: Path | None,
    seed: int,
    json: bool,
) -> int:
    recipe = job.with_slos(loaded.recipe, slo, required=True)
    job.check_rate(qps)
    budget_s = job.read_budget_s(budget) if budget else job.default_budget_s(recipe)
    out, report = job.output_paths(loaded, out, report)
    show_recipe(loaded)
    goal = f"{qps:g} requests/s on the fewest cores" if qps else "the highest rate"
    say(f"Goal: {goal}, with {' and '.join(map(str, recipe.slos))}")
    show_budget(budget, budget_s)
    start += job.download_s(recipe)
    with closing(Progress(start)) as progress:
        outcome = job.Job(recipe, budget_s, qps, seed).run(
            progress, start, lambda found: search_report.deliver(loaded, recipe, found, out, report, json)
        )
    if outcome.interrupted:
        return exit_codes.INTERRUPTED
    return exit_codes.FAILED if outcome.error else exit_codes.OF_VERDICT[outcome.verdict]


def verify(
    loaded: Loaded,
    start: float,
    *,
    slo: Sequence[str],
    qps: float | None,
    budget: str | None,
    base_url: str | None,
    model: str | None,
    json: bool,
) -> int:
    recipe = job.with_slos(loaded.recipe, slo, required=True)
    qps = verifying.rate_of(recipe, qps)
    budget_s = job.read_budget_s(budget) if budget else verifying.default_budget_s(recipe, qps)
    if model and not base_url:
        raise ConfigError("--served-model-name goes with --base-url")
    show_recipe(loaded)
    show_budget(budget, budget_s)
    start += 0 if base_url else job.download_s(recipe)
    with closing(Progress(start)) as progress:
        done = verifying.verify(recipe, qps, start + budget_s, progress, base_url, model)
    verdict.deliver(recipe, done, json)
    return exit_codes.INTERRUPTED if done.attempt.interrupted else exit_codes.OF_VERDICT[done.attempt.verdict]


def predict(loaded: Loaded, *, calibrate: bool, slo: Sequence[str], qps: float | None, json: bool) -> int:
    recipe = job.with_slos(loaded.recipe, slo)
    job.check_rate(qps)
    if not can_be_simulated(recipe):
        raise ConfigError(
            "only tune's own engine, with one worker and no speculation, can be predicted; use `tune bench sweep`"
        )
    show_recipe(loaded)
    dataset = Dataset(recipe.workload, recipe.model, say)
    if calibrate:
        say("Calibrating")
        try:
            prediction.calibrate_now(recipe, dataset, say)
        except Disturbed as error:
            say(f"Inconclusive: no calibration was stored, since {error}.", "yellow")
            return exit_codes.INCONCLUSIVE
    result = prediction.predict(recipe, dataset, qps)
    if json:
        print_json(result)
    else:
        prediction_sheet(recipe, result).print()
    return exit_codes.DONE
