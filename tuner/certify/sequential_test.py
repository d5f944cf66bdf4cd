"""Follows one run, request by request, until its evidence decides every SLO."""

import math
from collections.abc import Sequence

from msgspec import Struct

from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import queue_keeps_growing
from tune.tuner.certify.evidence import Evidence, Ledger
from tune.tuner.recipe.schema import Verdict
from tune.tuner.recipe.slo import Slo

CONFIDENCE = 0.95
RISK = round(1 - CONFIDENCE, 6)
_LOOK_AFTER_GROWTH = 1.03
# Stretches of a run that are shorter than a request are not independent.
_MIN_RUN_IN_REQUEST_TIMES = 15
# A short run may fall wholly in a lull. This also keeps out a latency that creeps up, which looks like one long burst.
_MIN_RUN_IN_BURSTS = 120
_FAR_BELOW = (
    0.7  # a lull lowers a median less than a tail or a mean, so one this far below its limit needs half as many
)
_SLACK = 1.5  # in planning, since another run may show larger bursts
_TREND = 30  # a growing queue makes a burst at least this part of the run; it spares most looks a slow test


def risk_of(attempt: int) -> float:
    """Shares the risk of a false pass among any number of attempts, counted from 0: 60%, 20%, 10%, 5% and so on."""
    return RISK * (0.6 if attempt == 0 else 0.4 / 2**attempt)


class SloResult(Struct, frozen=True):
    evidence: list[Evidence]
    verdicts: list[Verdict]
    risk: float
    requests: int = 0
    late_requests: int = 0  # with a sample beyond any limit
    failed_requests: int = 0
    least_requests: int = 0  # that a run needs, to be long against a request and against a burst
    overloaded: bool = False

    @property
    def verdict(self) -> Verdict:
        return "fail" if "fail" in self.verdicts else "pass" if set(self.verdicts) == {"pass"} else "inconclusive"

    def outlook(self, requests: float) -> float:
        """Returns the weight for a pass that another run of so many requests would most likely reach."""
        weight = min(each.outlook(requests) for each in self.evidence)
        return weight if requests >= _SLACK * self.least_requests else min(weight, requests / self.least_requests)

    def requests_needed(self, risk: float | None = None, usage: float | None = None) -> float:
        least = math.ceil(_SLACK * self.least_requests)
        return max(least, *(each.requests_needed(risk or self.risk, usage) for each in self.evidence))


def _bursts_needed(evidence: Evidence) -> float:
    is_plain = evidence.slo.percentile == 50 and evidence.measured_s < _FAR_BELOW * evidence.slo.limit_s
    return _MIN_RUN_IN_BURSTS / (2 if is_plain else 1)


class SequentialTest:
    """All SLOs must pass, so each may take the whole risk. Any one can fail, so they share the risk of that."""

    def __init__(self, slos: Sequence[Slo], risk: float) -> None:
        self.results: list[Result] = []
        self._slos, self._risk = slos, risk
        self._ledgers = {metric: Ledger(metric) for metric in ("e2e", *(slo.metric for slo in slos))}
        self._limits_s = {
            m: min((slo.limit_s for slo in slos if slo.metric == m), default=math.inf) for m in self._ledgers
        }
        self._late = self._failed = self._looked_at = 0
        self._busy_s = 0.0

    @property
    def is_time_to_look(self) -> bool:
        return len(self.results) >= self._looked_at * _LOOK_AFTER_GROWTH + 5

    def add(self, result: Result) -> None:
        """Takes requests in order of arrival, since in order of ending the slow ones would still be missing."""
        self.results.append(result)
        late = [max(ledger.add(result), default=0) > self._limits_s[metric] for metric, ledger in self._ledgers.items()]
        self._late += any(late)
        self._failed += bool(result.error)
        self._busy_s += result.ended - result.due

    def look(self) -> SloResult:
        count = self._looked_at = len(self.results)
        burst = self._ledgers["e2e"].burst()
        evidence = [self._ledgers[slo.metric].weigh(slo, burst) for slo in self._slos]
        span_s = self.results[-1].due - self.results[0].due if self.results else 0
        in_progress = self._busy_s / span_s if span_s else 0
        least = math.ceil(max(_MIN_RUN_IN_REQUEST_TIMES * in_progress, max(map(_bursts_needed, evidence)) * burst))
        passing = [span_s > 0 and count >= least and each.weight_for >= -math.log(self._risk) for each in evidence]
        within_limits = count > 0 and all(each.weight_for > 0 for each in evidence)
        overloaded = within_limits and burst > count / _TREND and queue_keeps_growing(self.results)
        verdicts: list[Verdict] = [
            "fail"
            if each.weight_against >= -math.log(self._risk / len(evidence))
            else "pass"
            if passes
            else "inconclusive"
            for each, passes in zip(evidence, passing, strict=True)
        ]
        return SloResult(evidence, verdicts, self._risk, count, self._late, self._failed, least, overloaded)
