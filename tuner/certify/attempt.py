"""One try at a certificate: fresh traffic at one rate, until the evidence decides or the time is up."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean

from msgspec import Struct

from tune.tuner.bench.client import Result
from tune.tuner.bench.load import UNFINISHED, Schedule
from tune.tuner.bench.summary import MAX_SEND_LAG_S, Summary
from tune.tuner.certify.sequential_test import SequentialTest, SloResult
from tune.tuner.recipe.schema import Verdict
from tune.tuner.recipe.slo import Slo
from tune.tuner.trial import outside_load as outside
from tune.tuner.trial.probe import patience_s
from tune.tuner.trial.server import Server
from tune.tuner.workload.arrivals import MAX_REQUESTS
from tune.tuner.workload.traffic import Traffic

_SAMPLES_FOR_PATIENCE = 500
# By now an idle server's threads have gone to sleep, and a longer pause would leave it in the same state.
MAX_IDLE_S = 0.05


class Attempt(Struct, frozen=True):
    qps: float
    standing: SloResult
    duration_s: float
    disturbance: str | None = None  # why the run says nothing about the server
    given_up: bool = False
    interrupted: bool = False
    first_error: str | None = None
    input_len: float = 0.0  # on average, as the server counted
    output_len: float = 0.0

    @property
    def verdict(self) -> Verdict:
        return "inconclusive" if self.disturbance else self.standing.verdict

    @property
    def pace(self) -> float:
        """Requests in a second of the test, which is above the rate if pauses were cut short."""
        return max(self.qps, self.standing.requests / self.duration_s if self.duration_s else 0.0)

    @property
    def verdicts(self) -> dict[str, Verdict]:
        pairs = zip(self.standing.evidence, self.standing.verdicts, strict=True)
        return {evidence.slo.name: "inconclusive" if self.disturbance else verdict for evidence, verdict in pairs}


def pace_of(results: Sequence[Result]) -> float:
    """Returns the pace that an attempt would have, from a run with all its pauses."""
    skipped_s, busy_until = 0.0, results[0].due
    for result in results:
        skipped_s += max(0.0, result.due - busy_until - MAX_IDLE_S)
        busy_until = max(busy_until, result.ended)
    return len(results) / max(busy_until - results[0].due - skipped_s, 1e-9)


def attempt(
    server: Server,
    traffic: Traffic,
    slos: Sequence[Slo],
    qps: float,
    *,
    risk: float,
    seed: int,
    deadline: float,
    give_up: Callable[[SloResult], bool],
    is_ours: bool = True,
) -> Attempt:
    """`give_up` hears every undecided standing.

    Only a server that `is_ours` is known to be idle between our requests, and can be told from outside load.
    """
    judge, begun, start = SequentialTest(slos, risk), list[Result](), time.monotonic()
    standing, stopped = judge.look(), False

    def follow(_: Result) -> bool:
        nonlocal standing, stopped
        while not stopped and len(judge.results) < len(begun) and begun[len(judge.results)].error != UNFINISHED:
            judge.add(begun[len(judge.results)])
            if judge.is_time_to_look:
                standing = judge.look()
                stopped = standing.verdict != "inconclusive" or give_up(standing)
        return stopped

    timeout_s = patience_s(slos, list(itertools.islice(traffic.samples(seed), _SAMPLES_FOR_PATIENCE)))
    max_idle_s = MAX_IDLE_S if is_ours else math.inf
    enough = math.ceil((qps + 2 / max_idle_s) * (deadline - start))
    arrivals = traffic.arrivals(qps, max(2, min(enough, MAX_REQUESTS)), seed)
    left_s, others, interrupted = deadline - time.monotonic(), outside.OutsideLoad(), False
    try:
        if left_s > 0:
            drain_s = left_s - arrivals[-1]
            schedule = Schedule(traffic.samples(seed), arrivals, drain_s, timeout_s=timeout_s, max_idle_s=max_idle_s)
            server.run(schedule, follow, begun)
    except KeyboardInterrupt:
        interrupted = True
    if not stopped:
        standing = judge.look()
    duration_s = time.monotonic() - start
    disturbance = (others.disturbance() if is_ours else None) or _client_lag(judge.results, standing)
    first_error = next((result.error for result in judge.results if result.error), None)
    given_up = stopped and standing.verdict == "inconclusive"
    served = [result for result in judge.results if not result.error]
    lengths = (fmean([getattr(result, kind) for result in served] or [0]) for kind in ("input_tokens", "output_tokens"))
    return Attempt(qps, standing, duration_s, disturbance, given_up, interrupted, first_error, *lengths)


def _client_lag(results: Sequence[Result], standing: SloResult) -> str | None:
    # Latency counts from when a request was due, so a slow client cannot cause a pass, nor a fail by more than its lag.
    if standing.verdict == "fail" and (lag_s := Summary(results).send_lag_s) > MAX_SEND_LAG_S:
        explained = all(each.measured_s - lag_s <= each.slo.limit_s for each in standing.evidence)
        return f"the load client fell {lag_s * 1e3:,.0f} ms behind its schedule" if explained else None
    return None
