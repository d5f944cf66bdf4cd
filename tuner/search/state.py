"""The records that a study stores: its trials, and the state from which a search resumes.

A change to their fields needs a new FORMAT_VERSION, and a migration in study.py.
"""

import math

import numpy as np
from msgspec import Struct, field

from tune.engine.protocol import TimedStep
from tune.tuner.certify.certifier import AttemptHistory
from tune.tuner.search.goal import Candidate
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.trial.idle_latency import IdleLatency
from tune.tuner.trial.probe import Probe
from tune.tuner.trial.settings import Settings

FORMAT_VERSION = 2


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


class EngineVariant(Struct, frozen=True):
    """What was measured of the engine with one set of values of the knobs that change the time of a step.

    Those are all that the simulator does not run itself: threads and quantization, for example.
    """

    idle_latency: IdleLatency | None = None  # None if it did not start
    calibration: Calibration | None = None  # None also if it misses an SLO when idle
    steps: list[TimedStep] = []  # to which the calibration was fitted


class Screening(Struct, frozen=True):
    """The result of simulating the space one knob at a time."""

    candidates: list[Candidate]  # the recipe's own first
    effects: dict[str, list[Candidate]]  # by knob: each of its values, with the other knobs held fixed
    leader: Candidate  # the best


class CurvePoint(Struct, frozen=True):
    """One point of a simulated curve of latency against load."""

    qps: float
    figures_s: dict[str, float]  # by SLO name


class Selection(Struct, frozen=True, kw_only=True):
    """The settings that a search has chosen, and the rate at which to certify them."""

    before: Candidate  # the recipe's own settings
    after: Candidate  # the winner, which may be the same
    qps: float
    fallback: Candidate | None = None  # if the winner saves cores: its settings with the recipe's cores
    # For the report:
    is_estimated: bool = True  # False if there was no time to estimate any capacity
    curves: dict[str, list[CurvePoint]] = {}  # for "before" and "after"
    effects: dict[str, list[Candidate]] = {}  # by knob, the candidates that show its effect
    advice: list[str] = []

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
    variants: dict[str, EngineVariant] = {}  # by the JSON of their knobs' values
    requests_per_simulation: int | None = None
    screening: Screening | None = None
    # A search by measurement:
    working_settings: Settings | None = None  # the first that met the SLOs on an idle server
    idle_latency: IdleLatency | None = None  # with those
    layouts: list[Settings] | None = None  # that are worth a trial
    # Both:
    selection: Selection | None = None
    attempt_history: AttemptHistory = field(default_factory=AttemptHistory)

    def restart_selection(self, budget_s: float) -> None:
        """Forgets what is only as good as the budget that it was found in. The risk that was used up stays so."""
        self.budget_s = budget_s
        self.variants = {}
        self.requests_per_simulation = None
        self.screening = None
        self.selection = None
        self.attempt_history.next_qps = None
