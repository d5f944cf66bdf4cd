"""What a search's attempts say about the rate at which the SLOs break, and about the chance of a pass at another rate.

The usage of the error budget (see evidence.py) is taken to grow as a power of the rate: (qps / capacity) ** steepness.
The search's estimate and the attempts give each pair of a capacity and a steepness a probability. This only steers the
choice of rates. No verdict rests on it.
"""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.evidence import Evidence, Floats
from tune.tuner.certify.sequential_test import SloResult

# The grid: capacities as logarithms of their ratio to the estimate, and steepnesses.
_LOG_RATIOS = np.linspace(-3, 3, 301)[:, None]
_STEEPNESSES = np.geomspace(1.5, 24, 13)[None, :]
_ESTIMATE_ERROR = 0.25  # the scale of a Student's t, since now and then an estimate is far off
_STEEPNESS_ERROR = 0.4  # of its logarithm
# A tenth of the late requests takes about a quarter less traffic on a busy server. On a mostly idle one they are late
# because a few happened to overlap, and it takes about 60% less.
_POWER_IF_BUSY = 0.13
_POWER_IF_IDLE = 0.4
_MAX_EXPOSURE = 40.0  # in late samples at the limit; the power law is too rough to trust an attempt beyond that
# The chance that an attempt says nothing about the capacity. One stall of the machine can fill a short one.
_FLUKE_IF_SHORT = 0.1
_FLUKE_IF_LONG = 1e-4
_MEAN_POWER = 4  # a late share grows much faster with the rate than a mean, and about like this power of it
_BURST_GROWTH = 1.5  # the power of the rate by which bursts get longer
_USAGES = np.linspace(0, 1, 101)


def steepness_of(attempt: Attempt) -> float:
    """Guesses the power of the rate by which the usage grows, from how busy the server was."""
    skipped_share = 1 - attempt.qps / attempt.wall_qps  # of the run's time, in which it would have been idle
    return 1 / (_POWER_IF_BUSY + skipped_share * (_POWER_IF_IDLE - _POWER_IF_BUSY))


def comparable_usage(evidence: Evidence) -> float:
    """Puts a mean's usage on the scale of a late share's."""
    return evidence.usage if evidence.slo.allowed_share else min(evidence.usage, 1e3) ** _MEAN_POWER


def wall_qps_at(qps: float, attempt: Attempt) -> float:
    """Predicts the requests a second of wall time at another rate. Only the part in which they overlap changes."""
    return max(qps, float(attempt.wall_qps * (qps / attempt.qps) ** (attempt.qps / attempt.wall_qps / 2)))


class CapacityBelief:
    """A probability distribution of the capacity, given an estimate and at least one attempt."""

    def __init__(self, estimate_qps: float, attempts: Sequence[Attempt]) -> None:
        self._capacities = estimate_qps * np.exp(_LOG_RATIOS)
        log_weights = -2.5 * np.log1p((_LOG_RATIOS / _ESTIMATE_ERROR) ** 2 / 4)
        log_weights = log_weights - (np.log(_STEEPNESSES / steepness_of(attempts[-1])) / _STEEPNESS_ERROR) ** 2 / 2
        for attempt in attempts:
            log_weights = log_weights + self._log_likelihood(attempt)
        weights = np.exp(log_weights - log_weights.max())
        self._weights = weights / weights.sum()

    @property
    def capacity_qps(self) -> float:
        """The median."""
        return float(self._capacities[np.searchsorted(self._weights.sum(axis=1).cumsum(), 0.5), 0])

    def usage_at(self, qps: float) -> float:
        """Returns the expected usage at a rate, counting a broken SLO as just broken."""
        return float((self._weights * np.minimum(self._usages(qps), 1)).sum())

    def chance_of_pass(self, qps: float, risk: float, time_s: float, like: Attempt, goes_on: bool = False) -> float:
        """Returns the chance that an attempt passes within so much time, if its bursts are `like` another's.

        If that attempt `goes_on`, it is the same one, and its requests so far count too.
        """
        slo_result = like.slo_result
        evidence = _binding(slo_result)
        burst_growth = max(qps / like.qps, 1) ** _BURST_GROWTH
        new_requests = wall_qps_at(qps, like) * time_s
        requests = new_requests + (slo_result.requests if goes_on else 0)
        if new_requests <= 0 or requests < slo_result.min_requests * burst_growth:
            return 0.0
        growth = requests / slo_result.requests / burst_growth
        passing_usage = min(_highest_passing_usage(each, growth, risk) for each in slo_result.evidence)
        new_share = new_requests / requests
        usages = np.minimum(self._usages(qps), 100)
        mean = new_share * usages + (1 - new_share) * comparable_usage(evidence)
        deviation = np.sqrt(new_share * usages / max(_exposure(evidence) * growth, 1e-9)) + 1e-9
        z = np.clip((passing_usage - mean) / deviation, -20, 20)
        return float((self._weights / (1 + np.exp(-1.7 * z))).sum())  # a logistic curve, which is near the normal one

    def _log_likelihood(self, attempt: Attempt) -> Floats:
        slo_result = attempt.slo_result
        evidence = _binding(slo_result)
        exposure = min(_exposure(evidence), _MAX_EXPOSURE)
        expected = self._usages(attempt.qps) * exposure + 1e-9
        poisson = min(comparable_usage(evidence), 20) * exposure * np.log(expected) - expected
        if slo_result.overloaded:  # it has too few independent samples to count, but its rate is beyond the capacity
            poisson -= 5 * (self._capacities > attempt.qps)
        is_short = attempt.verdict != "pass" and slo_result.requests < slo_result.min_requests
        fluke = _FLUKE_IF_SHORT if is_short else _FLUKE_IF_LONG
        return np.asarray(np.logaddexp(poisson - poisson.max(), math.log(fluke)))

    def _usages(self, qps: float) -> Floats:
        return np.asarray(np.minimum((qps / self._capacities) ** _STEEPNESSES, 1e3))


def _binding(slo_result: SloResult) -> Evidence:
    """Returns the evidence of the SLO that is nearest to breaking, or of equal ones the hardest to show."""
    return max(slo_result.evidence, key=lambda each: (comparable_usage(each), -_exposure(each)))


def _exposure(evidence: Evidence) -> float:
    """Returns how many independent late samples a run would have at a usage of 1."""
    return evidence.independent * (evidence.slo.allowed_share or 1 / _MEAN_POWER**2)


def _highest_passing_usage(evidence: Evidence, growth: float, risk: float) -> float:
    """Returns the highest comparable usage with which `growth` times the evidence would pass, or else -1."""
    power = 1 if evidence.slo.allowed_share else 1 / _MEAN_POWER

    def fails(usage: float) -> bool:
        longer = Evidence(slo=evidence.slo, usage=usage**power, independent=evidence.independent * growth)
        return longer.weight_for < -math.log(risk)

    num_passing = bisect.bisect_left(_USAGES, True, key=fails)
    return float(_USAGES[num_passing - 1]) if num_passing else -1.0
