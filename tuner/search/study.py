"""The search: Optuna proposes settings, probes find each one's rate, and fresh traffic checks the winner."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Literal, Protocol

import optuna

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench.metrics import round_down
from tune.tuner.bench.target import connect
from tune.tuner.deploy.supervisor import deploy, on_free_port
from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.probe import Probe, Prober
from tune.tuner.search.space import Settings, space_of

_CHECK_SHARE = 0.35  # of the budget, kept for checking the winner
_PROBES_PER_BUDGET = 24
_MARGIN = 1.15  # rates closer than this cannot be told apart by short runs
_STEP_DOWN = 0.8  # from a rate at the edge to one that may hold
_HOPELESS_TRIALS = 4  # if this many settings miss on an idle server, no more are tried
_LOWEST_LOAD = 0.05  # of the time that a server is busy; a lower rate would show nothing new
_STOP_S = 1.0  # to shut a server down


@dataclass
class Trial:
    number: int
    settings: Settings
    probes: list[Probe] = field(default_factory=list)
    error: str | None = None
    idle: Probe | None = None  # measured for as long as no settings have met the SLOs

    @property
    def qps(self) -> float:
        """The highest rate at which the SLOs were met."""
        return max((probe.qps for probe in self.probes if probe.met), default=0.0)


@dataclass
class Outcome:
    """`met`: the last check met the SLOs. `missed`: none of the settings do, even on an idle server."""

    trials: list[Trial] = field(default_factory=list)
    checks: list[Probe] = field(default_factory=list)
    elapsed_s: float = 0.0
    error: str | None = None  # what cut the check short
    interrupted: bool = False

    @property
    def idle(self) -> Probe | None:
        """The best that single requests did."""
        return min((trial.idle for trial in self.trials if trial.idle), key=lambda probe: probe.strain, default=None)

    @property
    def best(self) -> Trial:
        """On a tie the earliest, which is the user's own recipe."""
        return max(self.trials, key=lambda trial: trial.qps)

    @property
    def qps_to_try(self) -> float:
        """The rate that was confirmed, or else the highest that no check has ruled out."""
        if not self.checks:
            return self.best.qps
        return self.checks[-1].qps if self.checks[-1].met else round_down(self.checks[-1].qps * _STEP_DOWN)

    @property
    def verdict(self) -> Literal["met", "missed", "inconclusive"]:
        if self.idle and not self.idle.met and not self.interrupted:
            return "missed"
        return "met" if self.checks and self.checks[-1].met else "inconclusive"


class Observer(Protocol):
    def trial_started(self, trial: Trial) -> None: ...
    def trial_failed(self, trial: Trial) -> None: ...
    def probed(self, probe: Probe) -> None: ...
    def check_started(self, trial: Trial) -> None: ...


@contextmanager
def _real_server(recipe: Recipe) -> Iterator[Prober]:
    with deploy(on_free_port(recipe), progress=lambda _: None) as deployment:
        yield Prober(connect(deployment.url, recipe), recipe)


class Search:
    def __init__(
        self,
        recipe: Recipe,
        budget_s: float,
        seed: int,
        observer: Observer,
        serve: Callable[[Recipe], AbstractContextManager[Prober]] = _real_server,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._recipe, self._seed, self._observer, self._serve, self._clock = recipe, seed, observer, serve, clock
        self._space = space_of(recipe)
        self._start = clock()
        self._end = self._start + budget_s - _STOP_S
        self._trials_end = self._end - _CHECK_SHARE * budget_s
        self._probe_s = min(budget_s / _PROBES_PER_BUDGET, 120)
        self._startup_s = self._request_s = 0.0  # measured in the first trial
        self._outcome = Outcome()

    def run(self) -> Outcome:
        """A late failure or Ctrl-C keeps what has been found."""
        outcome = self._outcome
        try:
            self._run_trials()
            if outcome.best.qps:
                self._check(outcome.best)
        except (KeyboardInterrupt, EngineError) as error:
            if not any(trial.qps for trial in outcome.trials):
                raise
            outcome.interrupted, outcome.error = isinstance(error, KeyboardInterrupt), str(error) or None
        outcome.elapsed_s = self._clock() - self._start
        return outcome

    def _run_trials(self) -> None:
        outcome = self._outcome
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=self._seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.enqueue_trial({name: values[0] for name, values in self._space.items()})
        while not outcome.trials or self._worth_another_trial():
            proposal = study.ask()
            settings = {name: proposal.suggest_categorical(name, values) for name, values in self._space.items()}
            trial = next((tried for tried in outcome.trials if tried.settings == settings), None) or self._try(settings)
            # Settings that lost are ranked by the rate at which they would have just met the SLOs, roughly.
            proposal.set_constraint("met", 0.0 if trial.qps else 1.0)
            study.tell(proposal, trial.qps or max((p.qps / max(p.strain, _MARGIN) for p in trial.probes), default=0.0))
            if proposal.number > 20 * len(outcome.trials):
                break  # Optuna has settled on settings that were all tried

    def _worth_another_trial(self) -> bool:
        untried = math.prod(map(len, self._space.values())) > len(self._outcome.trials)
        in_time = self._clock() + self._startup_s + self._probe_s < self._trials_end
        hopeless = self._outcome.verdict == "missed" and len(self._outcome.trials) >= _HOPELESS_TRIALS
        return untried and in_time and not hopeless

    def _try(self, settings: Settings) -> Trial:
        trial = Trial(len(self._outcome.trials) + 1, settings)
        self._outcome.trials.append(trial)
        self._observer.trial_started(trial)
        try:
            with self._serve(self._recipe.changed(settings)) as prober:
                if not self._outcome.best.qps:
                    self._measure_from_idle(trial, prober)
                else:  # a challenger has to beat the best rate at its first try
                    self._climb(trial, prober, self._outcome.best.qps * _MARGIN, lowest=self._outcome.best.qps)
        except (ConfigError, EngineError) as error:
            if trial.number == 1:
                raise
            trial.error = str(error)
            self._observer.trial_failed(trial)
        return trial

    def _measure_from_idle(self, trial: Trial, prober: Prober) -> None:
        self._startup_s = self._startup_s or self._clock() - self._start
        if idle := prober.idle(self._end):
            trial.idle, self._request_s = idle
            self._observer.probed(trial.idle)
            if trial.idle.met:
                self._climb(trial, prober, 1 / self._request_s, lowest=0.0)

    def _climb(self, trial: Trial, prober: Prober, qps: float, lowest: float) -> None:
        """Brackets the highest rate above `lowest` that meets the SLOs, then narrows the bracket."""
        low, high = lowest, math.inf
        while probe := self._probe(prober, qps, self._probe_s, self._seed, self._trials_end):
            trial.probes.append(probe)
            low, high = (qps, high) if probe.met else (low, qps)
            if high <= low * _MARGIN * 1.01 or high * self._request_s < _LOWEST_LOAD:
                return
            stride = _MARGIN**2 if lowest else 2
            qps = low * stride if math.isinf(high) else math.sqrt(low * high) if low else high / 2

    def _check(self, best: Trial) -> None:
        """The winning run was picked for passing, so the rate that is reported comes from new arrivals."""
        if self._clock() + self._startup_s >= self._end:
            return
        self._observer.check_started(best)
        with self._serve(self._recipe.changed(best.settings)) as prober:
            checks, qps = self._outcome.checks, best.qps
            while not (checks and checks[-1].met):
                qps = round_down(qps * _STEP_DOWN)
                duration_s = min(0.6 * (self._end - self._clock()), 10 * self._probe_s)
                if not (probe := self._probe(prober, qps, duration_s, self._seed + 1 + len(checks), self._end)):
                    return
                checks.append(probe)

    def _probe(self, prober: Prober, qps: float, duration_s: float, seed: int, deadline: float) -> Probe | None:
        drain_s = max(self._probe_s, 10 * self._request_s, *(2 * slo.limit_s for slo in self._recipe.slos))
        if probe := prober.at(qps, duration_s, drain_s, seed, deadline):
            self._observer.probed(probe)
        return probe
