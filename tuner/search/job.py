"""What surrounds a search: its targets, its budget, its study and its server."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tune.engine.models.drafts.files import fetch
from tune.tuner.bench.acceptance import RANDOM_PROMPTS
from tune.tuner.certify import certificate
from tune.tuner.recipe import destinations, files, fingerprints
from tune.tuner.recipe.schema import Recipe
from tune.tuner.search import layouts
from tune.tuner.search.goal import Goal
from tune.tuner.search.measured import Measured
from tune.tuner.search.method import Context, Observer
from tune.tuner.search.modelled import Modelled
from tune.tuner.search.search import Outcome, search
from tune.tuner.search.space import Space, can_be_simulated, speculates
from tune.tuner.search.study import Study, open_study
from tune.tuner.storage import saving
from tune.tuner.trial import outside_load as outside
from tune.tuner.trial.server import TrialServer
from tune.tuner.workload import traffic
from tune.tuner.workload.dataset import Dataset

_WRAP_UP_S = 4.0  # to stop the server and write the report


def default_budget_s(recipe: Recipe) -> float:
    """The rarer late requests must be, the more it takes to show that. A search ends as soon as it has its verdict."""
    rarest = min(slo.allowed_share or 1.0 for slo in recipe.slos)
    minutes = 90 if rarest < 0.01 else 20 if rarest < 0.05 else 10
    return 60.0 * minutes * (1 if can_be_simulated(recipe) else 2)


def download_s(recipe: Recipe) -> float:
    """Fetches the model, and returns how long that took. It is not charged to a budget."""
    start = time.monotonic()
    if not recipe.external:
        fetch(recipe)
    return time.monotonic() - start


def output_paths(loaded: files.Loaded, out: Path | None, report: Path | None) -> tuple[Path, Path]:
    if out is None:
        out = Path(f"{loaded.recipe.name}.tuned.yaml")
        out = out.with_suffix(".tuned.yaml") if destinations.is_among(out, loaded.files) else out
        out = saving.unclaimed(out, is_own=lambda file: certificate.verdict_in(file) is not None)
    destinations.check({"--out": out}, loaded)  # a folder such as . has no name to give the report
    report = report or saving.unclaimed(out.with_suffix(".html"), destinations.is_own_result)
    destinations.check({"--out": out, "--report": report}, loaded)
    return out, report


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    budget_s: float
    qps: float | None = None
    seed: int = 0

    def run(
        self,
        observer: Observer,
        start: float,
        deliver: Callable[[Outcome], None] = lambda _: None,
        certify: bool = True,
    ) -> Outcome:
        """`start` is when the budget began, on time.monotonic's clock. The study stays open until `deliver` returns."""
        recipe, space, deadline = self.recipe, Space.of(self.recipe), start + self.budget_s - _WRAP_UP_S
        dataset = Dataset(recipe.workload, recipe.model, observer.note)
        if speculates(recipe) and not dataset.has_text:
            observer.note(RANDOM_PROMPTS)
        outside.refuse_beside_busy_deployments()
        fitting = layouts.that_fit(recipe, space.choices) if layouts.is_searched(recipe) else None
        key = fingerprints.digest([fingerprints.of(recipe).model_dump(), space.choices, self.qps, self.seed])
        with open_study(key, space, self.qps or 0.0, self.seed) as study:
            self._resume(study, observer)
            with closing(TrialServer(recipe, dataset, space, deadline, observer.note)) as stage:
                if (context_len := study.recall("context", int)) is None:
                    observer.stage("Starting a server")
                    study.note("context", context_len := stage.serve(space.own).target.context_len or 0)
                split = traffic.split(dataset, recipe.workload.burstiness, context_len or None)
                if split.description:
                    observer.note(split.description)
                goal = Goal(recipe, self.qps)
                context = Context(recipe, space, goal, split.tuning, stage, study, observer, self.seed, self.budget_s)
                method = Modelled(context) if can_be_simulated(recipe) else Measured(context, fitting)
                outcome = search(context, method, split.testing if certify else None, start, deadline)
            outcome.split, outcome.rows_too_long = split, dataset.num_too_long
            outcome.restarts, outcome.startup_s, outcome.elapsed_s = (
                stage.starts,
                stage.startup_s,
                time.monotonic() - start,
            )
            deliver(outcome)
            if outcome.verdict != "inconclusive":
                study.close()
        return outcome

    def _resume(self, study: Study, observer: Observer) -> None:
        """What was chosen in a hurry is chosen again when there is more time. Trials and spent risk remain."""
        if study.is_resumed:
            observer.note(f"Resuming an earlier search, with its {len(study.trials)} finished trials.")
        earlier_s = study.recall("budget", float)
        if earlier_s is None or 2 * earlier_s <= min(self.budget_s, default_budget_s(self.recipe)):
            study.forget("builds", "requests in a simulation", "screening", "choice", "next rate")
            study.note("budget", self.budget_s)
