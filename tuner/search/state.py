"""The records that a study stores: its trials, and the state from which a search resumes.

A change to their fields needs a new FORMAT_VERSION, and a migration in study.py.
"""

import json
import math

import numpy as np
from msgspec import Struct, field

from tune.engine.steps import TimedStep
from tune.tuner.certify.rates import AttemptHistory
from tune.tuner.search.goal import Candidate
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.drafting import Drafting
from tune.tuner.simulate.simulator import is_simulated
from tune.tuner.trial.idle_latency import IdleLatency
from tune.tuner.trial.loss import Loss, TokenScores
from tune.tuner.trial.probe import Probe
from tune.tuner.trial.settings import Settings

FORMAT_VERSION = 3


class Trial(Struct, frozen=True, kw_only=True):
    """The result of running some settings on a real server."""

    settings: Settings
    qps: float = 0.0  # the estimated capacity
    probes: list[Probe] = []
    error: str | None = None
    # Only in a search by simulation:
    predicted_s: dict[str, float] = {}  # by SLO name, simulated for the very requests of the first probe
    bias: dict[str, float] = {}  # by SLO name, measured latency over simulated
    steps: list[TimedStep] = []
    drafting: Drafting | None = None


class EngineVariant(Struct, frozen=True):
    """What was measured of the engine with one set of values of the knobs that change the time of a step.

    Those are all that the simulator does not run itself: threads and quantization, for example.
    """

    idle_latency: IdleLatency | None = None  # None if it did not start
    calibration: Calibration | None = None  # None also if it misses an SLO when idle
    steps: list[TimedStep] = []  # to which the calibration was fitted


def variant_key(settings: Settings) -> str:
    return json.dumps({name: value for name, value in settings.items() if not is_simulated(name)}, sort_keys=True)


class Screening(Struct, frozen=True):
    """The result of simulating the space one knob at a time."""

    candidates: list[Candidate]  # the recipe's own first
    effects: dict[str, list[Candidate]]  # by knob: each of its values, with the other knobs held fixed
    leader: Candidate  # the best


class CurvePoint(Struct, frozen=True):
    """One point of a simulated curve of latency against load."""

    qps: float
    figures_s: dict[str, float]  # by SLO name


class FrontPoint(Struct, frozen=True):
    """The most traffic that any settings carry, if all limits are multiplied by a factor."""

    limit_factor: float
    qps: float
    settings: Settings


class FormatEstimate(Struct, frozen=True, kw_only=True):
    """What other number formats would carry, and what they would lose."""

    changes: Settings  # from the recipe's formats
    qps: float | None  # None if it could not be estimated
    loss: Loss | None
    is_allowed: bool


class Selection(Struct, frozen=True, kw_only=True):
    """The settings that a search has chosen, and the rate at which to certify them."""

    before: Candidate  # the recipe's own settings
    after: Candidate  # the winner, which may be the same
    qps: float
    fallback: Candidate | None = None  # if the winner saves cores: its settings with the recipe's cores
    loss: Loss | None = None  # of the winner, if its formats are not the recipe's
    # For the report:
    is_estimated: bool = True  # False if there was no time to estimate any capacity
    curves: dict[str, list[CurvePoint]] = {}  # for "before" and "after"
    effects: dict[str, list[Candidate]] = {}  # by knob, the candidates that show its effect
    advice: list[str] = []
    front: list[FrontPoint] = []
    formats: list[FormatEstimate] = []

    @property
    def changes(self) -> Settings:
        """The winner's settings that are not the recipe's."""
        return self.changes_of(self.after.settings)

    def changes_of(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if value != self.before.settings[name]}

    def predicted_s(self, slo_name: str, qps: float) -> float:
        """Returns the winner's simulated latency at a rate, or NaN without a curve."""
        points = self.curves.get("after")
        if not points:
            return math.nan
        return float(np.interp(qps, [point.qps for point in points], [point.figures_s[slo_name] for point in points]))


class SearchState(Struct, kw_only=True):
    """All that a search remembers between commands, apart from its trials. None means not yet known."""

    version: int = FORMAT_VERSION
    is_finished: bool = False  # it had a verdict, so the same command starts a new study
    budget_s: float | None = None  # of the command in which the selection was begun
    context_len: int | None = None  # the server's; 0 if it does not say
    # A search by simulation:
    variants: dict[str, EngineVariant] = {}  # by `variant_key`
    requests_per_simulation: int | None = None
    screening: Screening | None = None
    # A search by measurement:
    working_settings: Settings | None = None  # the first that met the SLOs on an idle server
    idle_latency: IdleLatency | None = None  # with those
    layouts: list[Settings] | None = None  # that are worth a trial
    # Both:
    own_scores: TokenScores | None = None  # in the recipe's formats
    losses: dict[str, Loss] = {}  # by the JSON of the formats that differ
    selection: Selection | None = None
    attempt_history: AttemptHistory = field(default_factory=AttemptHistory)

    def restart_selection(self, budget_s: float) -> None:
        """Forgets what is only as good as the budget that it was found in. The risk that was used up stays so."""
        self.budget_s = budget_s
        self.variants = {}
        self.requests_per_simulation = None
        self.screening = None
        self.selection = None
        if self.idle_latency is None:  # a search by measurement keeps its trials, and so would not score them again
            self.own_scores = None
            self.losses = {}
        self.attempt_history.next_qps = None
        self.attempt_history.best_pass = None
