"""What the search loop asks of a way to judge settings, and what it tells those who watch."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec import Struct

from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.sequential_test import SloResult
from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.goal import Candidate, Goal
from tune.tuner.search.space import Settings, Space
from tune.tuner.search.study import Study, Trial
from tune.tuner.trial.server import TrialServer
from tune.tuner.workload.traffic import Traffic


class Observer(Protocol):
    def stage(self, text: str) -> None: ...
    def note(self, text: str) -> None: ...
    def tried(self, number: int, trial: Trial, changes: Settings) -> None: ...
    def looked(self, qps: float, standing: SloResult) -> None: ...
    def attempted(self, attempt: Attempt) -> None: ...


@dataclass(frozen=True)
class Context:
    """What a method works with."""

    recipe: Recipe
    space: Space
    goal: Goal
    traffic: Traffic
    stage: TrialServer
    study: Study
    observer: Observer
    seed: int
    budget_s: float


class Point(Struct, frozen=True):
    qps: float
    figures_s: dict[str, float]  # by SLO name


class Choice(Struct, frozen=True):
    before: Candidate
    after: Candidate
    qps: float  # to certify at
    fallback: Candidate | None = None  # if `after` saves cores: its settings with the recipe's cores
    # For the report:
    is_estimated: bool = True  # False if there was no time to find any rate
    curves: dict[str, list[Point]] = {}  # simulated, for "before" and "after"
    effects: dict[str, list[Candidate]] = {}  # by knob, with the others as they were when it was varied
    advice: list[str] = []

    def predicted_s(self, slo_name: str, qps: float) -> float:
        points = self.curves.get("after")
        return (
            float(np.interp(qps, [p.qps for p in points], [p.figures_s[slo_name] for p in points]))
            if points
            else math.nan
        )


class Method(Protocol):
    """Deadlines are on time.monotonic's clock."""

    def shortlist(self, deadline: float) -> list[Settings] | None:
        """Returns the first settings to try, or None if trials would tell nothing. May raise OutOfReach."""

    def certifying_s(self, end: float) -> float:
        """Returns how much of the time until `end` to keep for the certificate."""

    def dismiss(self, settings: Settings) -> float | None:
        """Returns the expected rate of settings that are not worth a trial."""

    def trial(self, settings: Settings, deadline: float) -> Trial | None:
        """Returns None if the time is too short."""

    def choose(self, deadline: float, end: float) -> Choice:
        """May run trials until `deadline`. What is left until `end` goes to the certificate."""
