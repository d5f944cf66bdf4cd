"""`tune search` and `tune verify`, from their flags to their exit codes.

`start` is when the command began, on time.monotonic's clock.
"""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tune.engine.errors import ConfigError
from tune.tuner.certify import verify as verifying
from tune.tuner.commands import exit_codes
from tune.tuner.commands.tuning_flags import check_rate, read_budget_s, with_slos
from tune.tuner.recipe import files
from tune.tuner.report import search as search_report
from tune.tuner.report import verdict
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.progress import Progress, show_budget
from tune.tuner.report.terminal import say
from tune.tuner.search import job


def search(
    arguments: Sequence[str],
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
    loaded = files.load(arguments)
    recipe = with_slos(loaded.recipe, slo, required=True)
    check_rate(qps)
    budget_s = read_budget_s(budget) if budget else job.default_budget_s(recipe)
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
    arguments: Sequence[str],
    start: float,
    *,
    slo: Sequence[str],
    qps: float | None,
    budget: str | None,
    base_url: str | None,
    model: str | None,
    json: bool,
) -> int:
    loaded = files.load(arguments)
    recipe = with_slos(loaded.recipe, slo, required=True)
    check_rate(qps)
    qps = verifying.rate_of(recipe, qps)
    budget_s = read_budget_s(budget) if budget else verifying.default_budget_s(recipe, qps)
    if model and not base_url:
        raise ConfigError("--served-model-name goes with --base-url")
    show_recipe(loaded)
    show_budget(budget, budget_s)
    start += 0 if base_url else job.download_s(recipe)
    with closing(Progress(start)) as progress:
        done = verifying.verify(recipe, qps, start + budget_s, progress, base_url, model)
    verdict.deliver(recipe, done, json)
    return exit_codes.INTERRUPTED if done.attempt.interrupted else exit_codes.OF_VERDICT[done.attempt.verdict]
