"""What a run says about an SLO, allowing for bursts and for being looked at again and again.

Late requests come in bursts, so n samples say only as much as n / D independent ones. A run that is to pass has too
few late samples to show D. But if the SLO were just broken, the run's slowest samples would be the late ones. So D is
measured on those: it is how much more their count varies, between long stretches of the run, than by chance.

The weight of evidence is a likelihood ratio over the n / D samples, averaged over how far from its limit the truth may
be. If the truth is on the other side, such a ratio ever reaches 1 / risk with a chance of at most `risk` (Ville's
inequality), however often it is looked at. D is an estimate, so benchmarks/honesty.py checks the whole rule.
"""

import math
from array import array
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies, rank_of
from tune.tuner.recipe.slo import Slo

Floats = NDArray[np.float64]

MIN_REQUESTS = 50
# A run's `usage` is its late share over the allowed one, or its mean over the limit. These are the true usages that a
# pass and a fail bet on, with their weights.
_PASSING = {0.02: 0.25, 0.15: 0.5, 0.4: 0.15, 0.7: 0.06, 0.9: 0.03, 0.97: 0.01}
_FAILING = {1.03: 0.05, 1.2: 0.2, 1.8: 0.35, 4.0: 0.25, 10.0: 0.15}
_STRETCHES = (15, 50)  # D is the larger of its values for a run cut into so many
_SLOWEST = (0.05, 0.1)  # and for these shares of slowest samples, which are steadier than the allowed one
_CAUTION = 1.06  # a power of D: the larger the bursts, the likelier that a run has missed the largest
_GAPS_IN_A_REQUEST = 3  # the gaps of one request share a queue, so they are worth no more than this many requests
_MIN_MARKED = 10
_MIN_RELATIVE_VARIANCE = 0.05  # a mean cannot be trusted to be steadier than this
# Nine runs in ten stay below this usage when the truth is a tenth.
PLANNED_USAGE = 0.3


class Evidence(Struct, frozen=True):
    slo: Slo
    requests: int = 0
    samples: int = 0
    late: int = 0  # samples beyond the limit
    measured_s: float = math.nan
    usage: float = 0.0
    independent: float = 0.0  # how many independent samples they are worth

    @property
    def weight_for(self) -> float:
        return _log_ratio(self.slo, self.usage, self.independent, _PASSING)

    @property
    def weight_against(self) -> float:
        return _log_ratio(self.slo, self.usage, self.independent, _FAILING)

    def weight_above(self, usage: float) -> float:
        """Weighs the usage that was seen against a lower one."""
        if self.usage <= usage:
            return 0.0
        seen = min(self.usage, 0.999 / self.slo.allowed_share if self.slo.allowed_share else 1e6)
        return self.independent * (_per_sample(self.slo, seen, seen) - _per_sample(self.slo, seen, usage))

    def outlook(self, requests: float) -> float:
        """Returns the weight for a pass that another run of this system would reach, in nine cases of ten."""
        independent = self.independent / max(self.requests, 1) * requests
        share = self.slo.allowed_share
        variance = max(self.usage, 0.01) / share if share else self.usage**2
        unlucky = self.usage + 1.3 * math.sqrt(variance / max(independent, 1))
        return _log_ratio(self.slo, unlucky, independent, _PASSING)

    def requests_needed(self, risk: float, usage: float | None = None) -> float:
        """For a pass, with bursts like this run's. By default the usage is this run's, or an unlucky tenth."""
        usage = max(self.usage, PLANNED_USAGE) if usage is None else usage
        # Before a run can show its bursts, a request is taken for a fifth of a sample.
        worth = self.independent / self.requests if self.independent else 0.2
        needed = 1.0
        while _log_ratio(self.slo, usage, needed, _PASSING) < -math.log(risk):
            if (needed := needed * 1.03) > 1e8:
                return math.inf
        return max(MIN_REQUESTS, math.ceil(needed / worth))


class Ledger:
    """The samples of one metric, in order of their requests' arrival."""

    def __init__(self, metric: str) -> None:
        self._metric, self._values, self._counts = metric, array("d"), array("q")

    def add(self, result: Result) -> list[float]:
        """A failed request is late in every sample that it should have had."""
        values = latencies(result, self._metric)
        if result.error and self._metric == "itl" and result.sample:
            values *= max(1, result.sample.output_len - 1)
        self._values.extend(values)
        self._counts.append(len(values))
        return values

    def burst(self) -> float:
        """Returns D for the slowest tenth or so."""
        values = np.array(self._values)
        return _burstiness(values, np.sort(values), np.array(self._counts), _SLOWEST) if len(values) else 1.0

    def weigh(self, slo: Slo, burst: float) -> Evidence:
        """`burst` is that of the requests' whole times."""
        values, counts = np.array(self._values), np.array(self._counts)
        size, requests, late = len(values), len(counts), int((values > slo.limit_s).sum())
        if not size:
            return Evidence(slo, requests)
        ordered = np.sort(values)
        dispersion = _burstiness(values, ordered, counts, (*_SLOWEST, slo.allowed_share or _SLOWEST[0]))
        if slo.percentile is None or slo.allowed_share is None:
            measured = float(values.mean())
            usage, spread = measured / slo.limit_s, _MIN_RELATIVE_VARIANCE
            if 0 < measured < math.inf:
                spread = max(spread, float(values.var()) / measured**2)
                dispersion = max(dispersion, _variance(values / measured, counts) / spread)
        else:
            measured = float(ordered[rank_of(slo.percentile, size) - 1])
            usage, spread = late / size / slo.allowed_share, 1.0
        independent = min(size / dispersion**_CAUTION, _GAPS_IN_A_REQUEST * requests / burst)
        return Evidence(slo, requests, size, late, measured, usage, independent / spread * (requests >= MIN_REQUESTS))


def _burstiness(values: Floats, ordered: Floats, counts: NDArray[np.int64], shares: Iterable[float]) -> float:
    """Returns D, the largest for any of these shares of slowest values. `counts` says how many each request has."""
    largest = 1.0
    for share in set(shares):
        marks = values >= ordered[-min(max(round(share * len(values)), _MIN_MARKED), len(values))]
        if (marked := float(marks.mean())) < 1:
            largest = max(largest, _variance(marks.astype(float), counts) / (marked * (1 - marked)))
    return largest


def _variance(values: Floats, counts: NDArray[np.int64]) -> float:
    """Returns the variance that each value adds to a long sum, from overlapping stretches of requests."""
    sums = np.append(0, (values - values.mean()).cumsum())[counts.cumsum()]
    requests, largest = len(counts), 0.0
    for stretches in _STRETCHES:
        length = max(1, requests // stretches)
        # The sums end at zero, so the run can be closed into a ring.
        spread = float(np.square(np.roll(sums, -length) - sums).sum())
        largest = max(largest, spread / length * requests / max(1, requests - length) / len(values))
    return largest


def _per_sample(slo: Slo, seen: float, truth: float) -> float:
    """Returns the log likelihood of a true usage against a usage of 1: binomial for a share, gamma for a mean."""
    if (share := slo.allowed_share) is None:
        return -math.log(truth) - min(seen, 1e6) * (1 / truth - 1)
    return seen * share * math.log(truth) + (1 - seen * share) * math.log((1 - truth * share) / (1 - share))


def _log_ratio(slo: Slo, seen: float, independent: float, bets: Mapping[float, float]) -> float:
    terms = [
        math.log(weight) + independent * _per_sample(slo, seen, truth)
        for truth, weight in bets.items()
        if truth * (slo.allowed_share or 0) < 1
    ]
    return max(terms) + math.log(sum(math.exp(term - max(terms)) for term in terms))
