"""`tune plan`: shows a recipe's processes and memory, and what `tune up` would change."""

from collections.abc import Sequence

from tune.engine.errors import ConfigError
from tune.tuner.commands import exit_codes
from tune.tuner.commands.loading import load_recipe
from tune.tuner.deploy.plan.plan import Plan
from tune.tuner.report import plan as plan_report
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.terminal import print_json


def run(
    arguments: Sequence[str] | None,
    *,
    predict: bool,
    calibrate: bool,
    slo: Sequence[str],
    qps: float | None,
    json: bool,
) -> int:
    """Returns the exit code."""
    loaded = load_recipe(arguments)
    if predict or calibrate:
        from tune.tuner.commands import predict as predict_command  # slow to import, and a plain plan does without

        return predict_command.run(loaded, calibrate=calibrate, slo=slo, qps=qps, json=json)
    if slo or qps is not None:
        raise ConfigError("--slo and --qps go with --predict")
    show_recipe(loaded)
    plan = Plan.preview(loaded.recipe)
    if json:
        print_json(plan_report.to_json(plan))
    else:
        plan_report.sheet(plan).print()
    if plan.refusal:
        raise plan.refusal
    return exit_codes.DONE
