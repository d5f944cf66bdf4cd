"""Takes the winner through attempts at falling rates, until one passes or the time is up."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tune.tuner.bench.metrics import round_down
from tune.tuner.certify.attempt import Attempt, attempt
from tune.tuner.certify.evidence import Evidence
from tune.tuner.certify.sequential_test import SloResult, risk_of
from tune.tuner.search.method import Choice, Context
from tune.tuner.trial import outside_load as outside
from tune.tuner.workload.traffic import Traffic

_MAX_ATTEMPTS = 6  # in one command
_AIMED_USAGE = 0.1
# An attempt is given up once its usage is above the first, with the second as evidence that it is no fluke.
_TOO_HIGH, _CONVINCING = 0.5, 3.0
# A tenth of the late requests takes about a quarter less traffic on a busy server. On a mostly idle one they are late
# because a few happened to overlap, and it takes about 60% less.
_RATE_PER_USAGE, _RATE_PER_USAGE_IF_IDLE = 0.13, 0.4
_LUCKY = 0.3  # of the requests that a pass may need, about half of all runs do with this share


def fresh_seed() -> int:
    """Beyond what --seed takes, so that no trial has met these arrivals, and no earlier attempt."""
    return 2**32 + secrets.randbits(31)


@dataclass(frozen=True)
class _Step:
    qps: float
    made: int  # attempts before it, also by commands that were cut short
    start: float


def certify(context: Context, choice: Choice, traffic: Traffic, deadline: float) -> Iterator[Attempt]:
    """The risk of a false pass is shared among all attempts of a study. A fixed rate is never lowered."""
    c, attempts = context, list[Attempt]()
    qps = c.goal.qps or c.study.recall("next rate", float) or round_down(choice.qps)
    while not attempts or _is_worth_another(c, attempts, deadline):
        if time.monotonic() + c.stage.restart_s(choice.after.settings, exactly=True) >= deadline:
            break
        c.observer.stage(f"Certifying at {qps:g} requests/s")
        server = c.stage.serve(choice.after.settings, exactly=True)
        step = _Step(qps, c.study.recall("attempts", int) or 0, time.monotonic())
        c.study.note("attempts", step.made + 1)

        def give_up(standing: SloResult, step: _Step = step) -> bool:
            c.observer.looked(step.qps, standing)
            return not c.goal.qps and _is_hopeless(standing, step, deadline - time.monotonic())

        risk = risk_of(step.made)
        done = attempt(
            server, traffic, c.recipe.slos, qps, risk=risk, seed=fresh_seed(), deadline=deadline, give_up=give_up
        )
        attempts.append(done)
        yield done
        c.observer.attempted(done)
        if done.disturbance and not done.interrupted and not outside.wait_for_quiet(deadline - done.duration_s):
            break
        if not c.goal.qps and not done.disturbance and (done.given_up or ran_too_high(done)):
            c.study.note("next rate", qps := _lower(qps, done.pace, done.standing))


def _is_worth_another(context: Context, attempts: list[Attempt], deadline: float) -> bool:
    last = attempts[-1]
    if last.interrupted or last.verdict == "pass" or len(attempts) >= _MAX_ATTEMPTS:
        return False
    if last.disturbance:
        return time.monotonic() + last.duration_s < deadline
    return not context.goal.qps and (last.given_up or last.verdict == "fail")


def _is_hopeless(standing: SloResult, step: _Step, left_s: float) -> bool:
    """Says whether the time left is better spent on a lower rate."""
    high = any(
        each.slo.allowed_share and each.usage > _TOO_HIGH and each.weight_above(_AIMED_USAGE) > _CONVINCING
        for each in standing.evidence
    )
    if not (high or standing.overloaded):
        return False
    pace = max(step.qps, standing.requests / (time.monotonic() - step.start))
    # Pauses are cut short, so only the part of the test in which requests overlap gets longer.
    lower_pace = pace * (_lower(step.qps, pace, standing) / step.qps) ** (step.qps / pace / 2)
    here_s = (standing.requests_needed() - standing.requests) / pace
    there_s = standing.requests_needed(risk_of(step.made + 1), _AIMED_USAGE) / lower_pace
    return standing.overloaded or (there_s < here_s and _LUCKY * there_s < left_s)


def ran_too_high(done: Attempt) -> bool:
    near = any(each.independent and _as_share(each) > _TOO_HIGH for each in done.standing.evidence)
    return done.verdict == "fail" or (done.verdict == "inconclusive" and not done.disturbance and near)


def rate_with_usage(usage: float, qps: float, pace: float, standing: SloResult) -> float:
    """Guesses from a run at `qps` where so much of the allowed share would be late."""
    seen = max(_AIMED_USAGE, *map(_as_share, standing.evidence))
    power = _RATE_PER_USAGE + (1 - qps / pace) * (_RATE_PER_USAGE_IF_IDLE - _RATE_PER_USAGE)
    return float(qps * max(0.4, (usage / seen) ** power))


def _as_share(evidence: Evidence) -> float:
    """A mean grows more slowly with the rate than a late share does."""
    return evidence.usage if evidence.slo.allowed_share else evidence.usage**4


def _lower(qps: float, pace: float, standing: SloResult) -> float:
    return round_down(min(0.8 * qps, rate_with_usage(_AIMED_USAGE, qps, pace, standing)))
