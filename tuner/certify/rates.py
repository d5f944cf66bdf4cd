"""Chooses the rates of a certification, and shares out its risk. It has no clock or server, so a simulation can run it.

Rates fall until one passes, and then rise for as long as the time allows. A rising series shares one risk, since it
ends at its first rate that does not pass: a false pass at any of them needs one at the first that is too high. Any
other attempt, be it a repeat, a step down or a resume, spends a new share.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from tune.tuner.bench.metrics import round_down
from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.capacity import CapacityBelief, comparable_usage, steepness_of, wall_qps_at
from tune.tuner.certify.evidence import Evidence
from tune.tuner.certify.sequential_test import risk_of

_MAX_ATTEMPTS_WITHOUT_A_PASS = 6  # in one command
# Stepping down:
_AIMED_USAGE = 0.1  # of the error budget, by the next attempt; see evidence.py for "usage"
_TOO_HIGH_USAGE = 0.5  # above this, a pass would take very long
_CONVINCING_WEIGHT = 3.0  # of evidence that such a usage is no fluke
_MEDIAN_SHARE_NEEDED = 0.3  # about half of all runs pass within this share of `requests_needed`
# Climbing:
_MIN_GAIN = 1.04
_MAX_GAIN = 2.0  # in one step
_GAIN_STEP = 1.015  # between the rates that are considered
_MIN_CHANCE = 0.5  # of a pass, for a rate to be tried
_MAX_EXPECTED_USAGE = 0.45  # so that the certificate also holds on a slightly slower day
_HOPELESS_CHANCE = 0.2


class AttemptHistory(Struct):
    """What a certification must remember when a search is resumed."""

    num_attempts: int = 0  # that were begun with a new share of the risk
    next_qps: float | None = None  # set once a rate has proved too high
    best_pass: Attempt | None = None


class Rung(NamedTuple):
    """A rate to attempt, and the risk of a false pass that the attempt may take."""

    qps: float
    risk: float


class _Prospect(NamedTuple):
    """A higher rate than the best pass, and the gain in requests a second that an attempt at it can expect."""

    expected_gain: float
    qps: float


class RateLadder:
    """The rates of one command's attempts. Call `next_rung` before each attempt, and `record` after it.

    `estimate_qps` is the rate at which the search expects an SLO to break. With `is_fixed`, the first rate is the only.
    """

    def __init__(self, history: AttemptHistory, first_qps: float, estimate_qps: float, is_fixed: bool = False) -> None:
        self._history = history
        self._first_qps = first_qps
        self._estimate_qps = estimate_qps
        self._is_fixed = is_fixed
        self._attempts = [history.best_pass] if history.best_pass else []  # that were not disturbed
        self._num_without_a_pass = 0
        self._is_climbing = False  # the latest attempt passed

    @property
    def belief(self) -> CapacityBelief | None:
        has_evidence = any(each.slo_result.requests for each in self._attempts)
        return CapacityBelief(self._estimate_qps, self._attempts) if has_evidence else None

    def next_rung(self, left_s: float) -> Rung | None:
        """Returns the next attempt, or None to stop. It spends the risk, so the history must be saved at once."""
        qps = self._next_qps(left_s)
        if qps is None:
            return None
        if not self._is_climbing:
            self._history.num_attempts += 1
        self._is_climbing = False
        return Rung(qps, risk_of(self._history.num_attempts - 1))

    def record(self, attempt: Attempt) -> None:
        history = self._history
        self._is_climbing = attempt.verdict == "pass"
        self._num_without_a_pass += attempt.verdict != "pass"
        if attempt.disturbance:
            return
        self._attempts.append(attempt)
        if attempt.verdict == "pass":
            history.best_pass = attempt
        elif not (history.best_pass or self._is_fixed) and (attempt.given_up or ran_too_high(attempt)):
            history.next_qps = _lower_rate(attempt)

    def should_give_up(self, so_far: Attempt, left_s: float) -> bool:
        """Whether the time left is better spent on a lower rate than on the attempt under way."""
        if self._is_fixed:
            return False
        if self._history.best_pass:
            return self._is_hopeless_climb(so_far, self._history.best_pass, left_s)
        slo_result = so_far.slo_result
        if slo_result.overloaded:
            return True
        if not any(map(_is_surely_too_high, slo_result.evidence)):
            return False
        finish_s = (slo_result.requests_needed() - slo_result.requests) / so_far.wall_qps
        retry_requests = slo_result.requests_needed(risk_of(self._history.num_attempts), _AIMED_USAGE)
        retry_s = retry_requests / wall_qps_at(_lower_rate(so_far), so_far)
        return bool(retry_s < finish_s and _MEDIAN_SHARE_NEEDED * retry_s < left_s)

    def qps_within(self, time_s: float) -> float | None:
        """Returns the higher rate that a new search could expect to certify, with so much time for its last attempt."""
        belief = self.belief
        if self._is_fixed or not (belief and self._history.best_pass):
            return None
        return max((each.qps for each in self._prospects(belief, risk_of(0), time_s, math.inf)), default=None)

    def _next_qps(self, left_s: float) -> float | None:
        history = self._history
        last = self._attempts[-1] if self._attempts else None
        if self._num_without_a_pass >= _MAX_ATTEMPTS_WITHOUT_A_PASS:
            return None
        if self._is_fixed:
            return None if last else self._first_qps
        best_pass = history.best_pass
        if not best_pass:
            is_out_of_time = last and not (last.given_up or last.verdict == "fail")
            return None if is_out_of_time else history.next_qps or rate_to_test(self._first_qps)
        belief = self.belief
        assert belief
        risk = risk_of(history.num_attempts - 1 if self._is_climbing else history.num_attempts)
        # An attempt that ended sooner than the pass may only have met a stall, so its rate stays open.
        long_attempts = (each for each in self._attempts if each.slo_result.requests >= best_pass.slo_result.requests)
        too_high_qps = min((each.qps for each in long_attempts if each.qps > best_pass.qps), default=math.inf)
        best = max(self._prospects(belief, risk, left_s, too_high_qps), default=None)
        return best.qps if best else None

    def _prospects(self, belief: CapacityBelief, risk: float, time_s: float, below_qps: float) -> Iterator[_Prospect]:
        """Yields the rates that would gain enough, and that are likely to pass in time."""
        best = self._history.best_pass
        assert best
        rates = {rate_to_test(best.qps * _GAIN_STEP**step) for step in range(round(math.log(_MAX_GAIN, _GAIN_STEP)))}
        for qps in sorted(qps for qps in rates if _MIN_GAIN * best.qps <= qps < below_qps):
            chance = belief.chance_of_pass(qps, risk, time_s, like=best)
            if chance < _MIN_CHANCE or belief.usage_at(qps) > _MAX_EXPECTED_USAGE:
                return
            yield _Prospect(chance**2 * (qps - best.qps), qps)

    def _is_hopeless_climb(self, so_far: Attempt, best_pass: Attempt, left_s: float) -> bool:
        """A short run has too few bursts to judge by, since one of them may fill it."""
        slo_result = so_far.slo_result
        if 2 * slo_result.requests < best_pass.slo_result.requests:
            return False
        if slo_result.overloaded:
            return True
        if max(map(comparable_usage, slo_result.evidence)) < _MAX_EXPECTED_USAGE:
            return False
        belief = CapacityBelief(self._estimate_qps, [*self._attempts, so_far])
        chance = belief.chance_of_pass(so_far.qps, slo_result.risk, left_s, like=so_far, goes_on=True)
        return chance < _HOPELESS_CHANCE


def rate_to_test(qps: float) -> float:
    """Rounds a rate for a certificate. Two digits would give away up to a tenth of it."""
    return round_down(qps, digits=3)


def ran_too_high(attempt: Attempt) -> bool:
    """Whether the attempt failed, or ended undecided so near a limit that a lower rate should be tried."""
    if attempt.verdict == "fail":
        return True
    is_near = any(each.independent and comparable_usage(each) > _TOO_HIGH_USAGE for each in attempt.slo_result.evidence)
    return attempt.verdict == "inconclusive" and not attempt.disturbance and is_near


def rate_with_usage(usage: float, attempt: Attempt) -> float:
    """Estimates from one attempt alone the rate that would have this usage. It is at least 40% of the attempt's."""
    seen = max(_AIMED_USAGE, *map(comparable_usage, attempt.slo_result.evidence))
    return float(attempt.qps * max((usage / seen) ** (1 / steepness_of(attempt)), 0.4))


def _lower_rate(attempt: Attempt) -> float:
    return rate_to_test(min(0.8 * attempt.qps, rate_with_usage(_AIMED_USAGE, attempt)))


def _is_surely_too_high(evidence: Evidence) -> bool:
    if not evidence.slo.allowed_share:  # the SLO is on a mean
        return False
    return evidence.usage > _TOO_HIGH_USAGE and evidence.weight_above(_AIMED_USAGE) > _CONVINCING_WEIGHT
