"""Takes settings through attempts at falling rates, until one passes or the time is up."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from tune.tuner.bench.metrics import round_down
from tune.tuner.certify.attempt import Attempt, CertifyObserver, fresh_seed, run_attempt
from tune.tuner.certify.evidence import Evidence
from tune.tuner.certify.sequential_test import SloResult, risk_of
from tune.tuner.recipe.slo import Slo
from tune.tuner.trial.outside_load import wait_for_quiet
from tune.tuner.trial.server import TrialServer
from tune.tuner.trial.settings import Settings
from tune.tuner.workload.traffic import Traffic

_MAX_ATTEMPTS = 6  # in one command
_AIMED_USAGE = 0.1  # of the error budget, by the next attempt; see evidence.py for "usage"
_TOO_HIGH_USAGE = 0.5  # above this, a pass would take very long
_CONVINCING_WEIGHT = 3.0  # of evidence that such a usage is no fluke
# The rate goes with a power of the usage. A tenth of the late requests takes about a quarter less traffic on a busy
# server. On a mostly idle one they are late because a few happened to overlap, and it takes about 60% less.
_POWER_IF_BUSY = 0.13
_POWER_IF_IDLE = 0.4
_MEDIAN_SHARE_NEEDED = 0.3  # about half of all runs pass within this share of `requests_needed`


class AttemptHistory(Struct):
    """What a certification must remember when a search is resumed."""

    num_attempts: int = 0  # that were begun, and so have used up their share of the risk
    next_qps: float | None = None  # set once a rate has proved too high


@dataclass(frozen=True, kw_only=True)
class Certifier:
    """Runs the attempts of one search, which share the risk of a false pass, also across resumes."""

    trial_server: TrialServer
    traffic: Traffic
    slos: Sequence[Slo]
    fixed_qps: float | None  # a rate that the user asked for, which is never lowered
    history: AttemptHistory
    save_history: Callable[[], None]  # called after each change
    observer: CertifyObserver
    deadline: float

    def attempts(self, settings: Settings, first_qps: float) -> Iterator[Attempt]:
        """Yields each attempt as it ends. The last one has the verdict."""
        qps = self.fixed_qps or self.history.next_qps or round_down(first_qps)
        for _ in range(_MAX_ATTEMPTS):
            if time.monotonic() + self.trial_server.restart_s(settings, exactly=True) >= self.deadline:
                return
            attempt = self._attempt(settings, qps)
            if not (attempt.disturbance or self.fixed_qps) and (attempt.given_up or ran_too_high(attempt)):
                qps = self.history.next_qps = _lower_rate(qps, attempt.wall_qps, attempt.slo_result)
                self.save_history()  # at once, so that a search that is interrupted now does not repeat the rate
            yield attempt
            self.observer.attempt_ended(attempt)
            if attempt.disturbance:
                if not self._wait_to_repeat(attempt):
                    return
                continue
            if self.fixed_qps:
                return
            if attempt.interrupted or not (attempt.given_up or attempt.verdict == "fail"):
                return

    def _attempt(self, settings: Settings, qps: float) -> Attempt:
        self.observer.phase_started(f"Certifying at {qps:g} requests/s")
        server = self.trial_server.serve(settings, exactly=True)
        start = time.monotonic()
        risk = risk_of(self.history.num_attempts)
        self.history.num_attempts += 1
        self.save_history()  # before the attempt, so that killing the command does not win its risk back
        return run_attempt(
            server,
            self.traffic,
            self.slos,
            qps=qps,
            risk=risk,
            seed=fresh_seed(),
            deadline=self.deadline,
            on_progress=self.observer.attempt_progressed,
            should_give_up=lambda slo_result: self._should_give_up(slo_result, qps, start),
        )

    def _wait_to_repeat(self, disturbed: Attempt) -> bool:
        """Waits for quiet. Returns whether there is then time to repeat the attempt."""
        if disturbed.interrupted:
            return False
        latest_start = self.deadline - disturbed.duration_s
        is_quiet = wait_for_quiet(latest_start)
        return is_quiet and time.monotonic() < latest_start

    def _should_give_up(self, slo_result: SloResult, qps: float, start: float) -> bool:
        """Whether the time left is better spent on a lower rate."""
        if self.fixed_qps:
            return False
        if slo_result.overloaded:
            return True
        if not any(map(_is_surely_too_high, slo_result.evidence)):
            return False
        now = time.monotonic()
        wall_qps = max(qps, slo_result.requests / (now - start))
        # Pauses are cut short, so at a lower rate only the part of the test in which requests overlap gets longer.
        lower_wall_qps = wall_qps * (_lower_rate(qps, wall_qps, slo_result) / qps) ** (qps / wall_qps / 2)
        finish_s = (slo_result.requests_needed() - slo_result.requests) / wall_qps
        retry_s = slo_result.requests_needed(risk_of(self.history.num_attempts), _AIMED_USAGE) / lower_wall_qps
        return bool(retry_s < finish_s and _MEDIAN_SHARE_NEEDED * retry_s < self.deadline - now)


def ran_too_high(attempt: Attempt) -> bool:
    """Whether the attempt failed, or ended undecided so near a limit that a lower rate should be tried."""
    if attempt.verdict == "fail":
        return True
    is_near = any(
        each.independent and _comparable_usage(each) > _TOO_HIGH_USAGE for each in attempt.slo_result.evidence
    )
    return attempt.verdict == "inconclusive" and not attempt.disturbance and is_near


def rate_with_usage(usage: float, qps: float, wall_qps: float, slo_result: SloResult) -> float:
    """Estimates the rate that would have this usage, from a run at `qps`. It is at least 40% of that."""
    seen = max(_AIMED_USAGE, *map(_comparable_usage, slo_result.evidence))
    skipped_share = 1 - qps / wall_qps  # of the run's time, in which the server would have been idle
    power = _POWER_IF_BUSY + skipped_share * (_POWER_IF_IDLE - _POWER_IF_BUSY)
    return float(qps * max(0.4, (usage / seen) ** power))


def _lower_rate(qps: float, wall_qps: float, slo_result: SloResult) -> float:
    return round_down(min(0.8 * qps, rate_with_usage(_AIMED_USAGE, qps, wall_qps, slo_result)))


def _is_surely_too_high(evidence: Evidence) -> bool:
    if not evidence.slo.allowed_share:  # the SLO is on a mean
        return False
    return evidence.usage > _TOO_HIGH_USAGE and evidence.weight_above(_AIMED_USAGE) > _CONVINCING_WEIGHT


def _comparable_usage(evidence: Evidence) -> float:
    """Puts a mean's usage on the scale of a late share's, which grows much faster with the rate."""
    return evidence.usage if evidence.slo.allowed_share else evidence.usage**4
