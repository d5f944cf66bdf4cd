"""The search from end to end: calibrate, simulate, measure, certify."""

import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench.metrics import round_down
from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.certify import certify, ran_too_high, rate_with_usage
from tune.tuner.recipe.schema import Verdict
from tune.tuner.search.goal import Candidate
from tune.tuner.search.method import Choice, Context, Method
from tune.tuner.search.study import Proposal, Trial
from tune.tuner.trial.idle_latency import IdleLatency, OutOfReach
from tune.tuner.trial.outside_load import Disturbed
from tune.tuner.workload.traffic import Split, Traffic

_BATCH = 3  # proposals that are sorted so as to share restarts
_PATIENCE = 20  # proposals in a row that are not worth a trial


@dataclass
class Outcome:
    trials: list[Trial]
    choice: Choice | None = None
    attempts: list[Attempt] = field(default_factory=list)
    floor: IdleLatency | None = None  # if an SLO is out of reach
    has_fixed_rate: bool = False
    split: Split | None = None
    rows_too_long: int = 0
    startup_s: float = 0.0
    chosen_after_s: float = 0.0
    elapsed_s: float = 0.0
    restarts: int = 0
    error: str | None = None  # what cut it short
    disturbance: str | None = None  # the outside load that left it nothing to choose by
    interrupted: bool = False

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.floor else self.attempts[-1].verdict if self.attempts else "inconclusive"

    @property
    def peak_qps(self) -> float | None:
        return self.split.peak_qps if self.split else None

    @property
    def breaks_at_qps(self) -> float:
        """The estimate, held to what the last attempt showed."""
        qps = self.corrected(self.choice.after.qps) if self.choice else 0.0
        if qps and self.attempts and self.verdict != "inconclusive":
            return (max if self.verdict == "pass" else min)(qps, self.attempts[-1].qps)
        return qps

    def corrected(self, estimated_qps: float) -> float:
        """If certifying had to step down, or ran near the limit, all estimates were too high by as much."""
        if not (self.choice and self.attempts):
            return estimated_qps
        last = self.attempts[-1]
        factors = [1.0, last.qps / round_down(self.choice.qps)]
        if ran_too_high(last) and self.choice.after.qps:
            factors.append(rate_with_usage(1.0, last.qps, last.pace, last.standing) / self.choice.after.qps)
        return estimated_qps * min(factors)


def search(context: Context, method: Method, testing: Traffic | None, start: float, deadline: float) -> Outcome:
    """Without traffic for `testing`, it stops at the choice. Ctrl-C or a late failure keeps what has been found."""
    study, outcome = context.study, Outcome(context.study.trials, has_fixed_rate=bool(context.goal.qps))
    try:
        outcome.choice = study.recall("choice", Choice) or _choose(context, method, deadline)
        study.note("choice", outcome.choice)
        outcome.chosen_after_s = time.monotonic() - start
        while testing:
            for done in certify(context, outcome.choice, testing, deadline):
                outcome.attempts.append(done)
                outcome.interrupted = done.interrupted
            if outcome.verdict != "fail" or not (fallback := outcome.choice.fallback):
                break
            context.observer.note("So few cores are not enough. Trying as many as your recipe has.")
            outcome.choice, outcome.attempts = replace(outcome.choice, after=fallback, fallback=None), []
            study.note("choice", outcome.choice)
    except OutOfReach as error:
        outcome.floor = error.floor
    except Disturbed as error:
        outcome.disturbance = str(error)
    except KeyboardInterrupt:
        outcome.interrupted, outcome.choice = True, outcome.choice or _best_so_far(context)
    except (ConfigError, EngineError) as error:
        if not outcome.choice:
            raise
        outcome.error = str(error)
    return outcome


def _choose(context: Context, method: Method, end: float) -> Choice:
    if (shortlist := method.shortlist(end)) is None:
        return method.choose(time.monotonic(), end)
    context.observer.stage("Measuring")
    deadline = end - method.certifying_s(end)
    proposals = [Proposal(settings) for settings in shortlist]
    while proposals and _try_all(context, method, proposals, deadline):
        proposals = _worthwhile_proposals(context, method, deadline)
    context.observer.stage("Choosing")
    return method.choose(deadline, end)


def _try_all(context: Context, method: Method, proposals: list[Proposal], deadline: float) -> bool:
    """Whatever the running server can take goes first. Returns False once the time is too short for one."""
    study, in_time = context.study, True
    while proposals:
        proposals.remove(proposal := min(proposals, key=lambda each: context.stage.restart_s(each.settings)))
        trial = None
        if not any(earlier.settings == proposal.settings for earlier in study.trials):
            try:
                trial = method.trial(proposal.settings, deadline)
            except (ConfigError, EngineError) as error:
                trial = Trial(proposal.settings, error=str(error))
            in_time &= trial is not None
        if trial:
            study.tell(proposal, trial.qps, trial)
            context.observer.tried(len(study.trials), trial, context.space.changes(trial.settings))
        else:
            study.drop(proposal)
    return in_time


def _worthwhile_proposals(context: Context, method: Method, deadline: float) -> list[Proposal]:
    study, batch, in_vain = context.study, list[Proposal](), 0
    while len(batch) < _BATCH and in_vain < _PATIENCE and time.monotonic() < deadline:
        proposal, in_vain = study.propose(), in_vain + 1
        if tried := next((trial for trial in study.trials if trial.settings == proposal.settings), None):
            study.tell(proposal, tried.qps)
        elif any(each.settings == proposal.settings for each in batch):
            study.drop(proposal)
        elif (expected_qps := method.dismiss(proposal.settings)) is not None:
            study.tell(proposal, expected_qps)
        else:
            batch, in_vain = [*batch, proposal], 0
    return batch


def _best_so_far(context: Context) -> Choice | None:
    tried = [Candidate(trial.settings, trial.qps) for trial in context.study.trials if trial.qps]
    if not (own := next((each for each in tried if each.settings == context.space.own), None)):
        return None
    best = max(tried, key=context.goal.rank)
    best = best if context.goal.beats(best, own, 1.2) else own
    return Choice(own, best, context.goal.qps or best.qps / 2)
