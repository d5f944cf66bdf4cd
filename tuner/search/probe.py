"""One question to a running server: does it meet the SLOs at this rate?"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tune.tuner.bench.arrivals import arrival_times
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import UNFINISHED, Schedule, run_alone, run_load
from tune.tuner.bench.metrics import latencies, queue_keeps_growing, rank_of, statistic
from tune.tuner.bench.target import CHAT, Target
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import Slo
from tune.tuner.workload.dataset import Dataset

MIN_REQUESTS = 10
_IDLE_REQUESTS = 3


@dataclass(frozen=True)
class Probe:
    qps: float
    requests: int  # that the figures rest on
    measured_s: dict[str, float]  # by SLO name
    strain: float  # the highest ratio of a measured figure to its limit
    met: bool


class Prober:
    def __init__(self, target: Target, recipe: Recipe) -> None:
        self._target, self._workload, self._slos = target, recipe.workload, recipe.slos
        self._dataset = Dataset(recipe.workload, recipe.model)
        if self._dataset.has_messages:
            self._target = replace(target, url=target.url.copy_with(path=CHAT))

    def idle(self, deadline: float) -> tuple[Probe, float] | None:
        """Returns the best that single requests do, and the seconds one takes; or None if time runs out."""
        samples = self._dataset.draw(0, self._target.context_len)
        results = [run_alone(self._target, next(samples), deadline - time.monotonic()) for _ in range(_IDLE_REQUESTS)]
        if not (done := [result for result in results if not result.error]):
            return None
        best = min((self._judge(0, [result]) for result in done), key=lambda probe: probe.strain)
        return best, min(result.ended - result.due for result in done)

    def at(self, qps: float, duration_s: float, drain_s: float, seed: int, deadline: float) -> Probe | None:
        """Returns None if the deadline leaves no room for an answer."""
        count = max(MIN_REQUESTS, round(qps * duration_s))
        arrivals = arrival_times(qps, self._workload.burstiness, count, seed)
        spare_s = deadline - time.monotonic() - arrivals[-1]
        if spare_s <= 0:
            return None
        late: Counter[Slo] = Counter()
        lost = False

        def cannot_pass(result: Result) -> bool:
            nonlocal lost
            lost |= bool(result.error)
            for slo in self._slos:
                if slo.percentile is not None and slo.metric != "itl":  # the others have no fixed number of samples
                    late[slo] += any(sample > slo.limit_s for sample in latencies(result, slo.metric))
                    lost |= late[slo] > count - rank_of(slo.percentile, count)
            return lost

        samples = list(itertools.islice(self._dataset.draw(seed, self._target.context_len), count))
        results = run_load(self._target, Schedule(samples, arrivals, min(drain_s, spare_s)), cannot_pass)
        if lost:
            return self._judge(qps, [result for result in results if result.error != UNFINISHED])
        if spare_s < drain_s and any(result.error for result in results):
            return None
        return self._judge(qps, results)

    def _judge(self, qps: float, results: Sequence[Result]) -> Probe:
        measured = {slo.name: statistic(results, slo.metric, slo.percentile) for slo in self._slos}
        # A metric has no samples when all of a request's tokens came in one chunk.
        strain = max(0.0 if math.isnan(measured[slo.name]) else measured[slo.name] / slo.limit_s for slo in self._slos)
        steady = not any(result.error for result in results) and not queue_keeps_growing(results)
        return Probe(qps, len(results), measured, strain, strain <= 1 and steady)
