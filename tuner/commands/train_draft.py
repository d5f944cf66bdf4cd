"""`tune train-draft`: trains heads for speculative decoding, and reports how well they guess."""

from pathlib import Path
from typing import Literal

from tune.tuner.commands.exit_codes import DONE, INTERRUPTED
from tune.tuner.commands.tuning_flags import read_budget_s
from tune.tuner.recipe import files
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.terminal import print_json


def run(
    method: Literal["medusa", "eagle", "eagle3"],
    arguments: list[str],
    prompts: str | None,
    budget: str,
    out: Path | None,
    seed: int,
    force: bool,
    json: bool,
) -> int:
    """Returns the exit code."""
    loaded = files.load(arguments)
    budget_s = read_budget_s(budget)
    show_recipe(loaded, with_workload=False)
    from tune.tuner.distil import job  # loads torch, so only once the input is known to be good

    out = out or Path(f"{loaded.recipe.name}-{method}")
    result = job.train_draft(loaded.recipe, method, prompts, budget_s, out, seed, force)
    if json:
        print_json(result)
    else:
        job.sheet(result).print()
    return INTERRUPTED if result["interrupted"] else DONE
