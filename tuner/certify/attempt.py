"""One try at a certificate: fresh traffic at one rate, until the evidence decides or the time is up."""

import itertools
import math
import secrets
import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Protocol

from msgspec import Struct

from tune.tuner.bench.client import Result
from tune.tuner.bench.load import UNFINISHED, Schedule
from tune.tuner.bench.summary import MAX_SEND_LAG_S, Summary
from tune.tuner.certify.sequential_test import SequentialTest, SloResult
from tune.tuner.recipe.schema import Verdict
from tune.tuner.recipe.slo import Slo
from tune.tuner.trial.outside_load import OutsideLoad
from tune.tuner.trial.probe import request_timeout_s
from tune.tuner.trial.server_under_test import ServerUnderTest
from tune.tuner.workload.arrivals import MAX_REQUESTS
from tune.tuner.workload.traffic import Traffic

_SAMPLES_FOR_TIMEOUT = 500  # the longest answer among so many sets the timeout of every request
# Once a server of our own has been idle this long, the next request is sent at once. By then its threads have gone to
# sleep, and a longer pause would leave it in the same state.
MAX_IDLE_S = 0.05


class Attempt(Struct, frozen=True, kw_only=True):
    """The record of one sequential test on a real server, at one rate."""

    qps: float
    slo_result: SloResult
    duration_s: float
    disturbance: str | None  # why the run says nothing about the server
    given_up: bool  # it was stopped undecided, in favour of a lower rate
    interrupted: bool
    first_error: str | None
    mean_input_len: float  # as the server counted
    mean_output_len: float

    @property
    def verdict(self) -> Verdict:
        return "inconclusive" if self.disturbance else self.slo_result.verdict

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """By SLO name."""
        pairs = zip(self.slo_result.evidence, self.slo_result.verdicts, strict=True)
        return {evidence.slo.name: "inconclusive" if self.disturbance else verdict for evidence, verdict in pairs}

    @property
    def wall_qps(self) -> float:
        """Requests per second of wall time. It is above `qps` if idle pauses were cut short."""
        return max(self.qps, self.slo_result.requests / self.duration_s if self.duration_s else 0.0)


class CertifyObserver(Protocol):
    """Is told how a certification is going, in order to show it."""

    def phase_started(self, title: str) -> None: ...
    def note(self, text: str) -> None: ...
    def attempt_progressed(self, slo_result: SloResult) -> None: ...
    def attempt_ended(self, attempt: Attempt) -> None: ...


def fresh_seed() -> int:
    """Returns a seed beyond what --seed takes, so that no trial has met its arrivals, and no earlier attempt."""
    return 2**32 + secrets.randbits(31)


def wall_qps_of(results: Sequence[Result]) -> float:
    """Returns the `wall_qps` that an attempt would have, from a run that kept all its pauses."""
    skipped_s = 0.0
    busy_until = results[0].due
    for result in results:
        skipped_s += max(0.0, result.due - busy_until - MAX_IDLE_S)
        busy_until = max(busy_until, result.ended)
    return len(results) / max(busy_until - results[0].due - skipped_s, 1e-9)


def run_attempt(
    server: ServerUnderTest,
    traffic: Traffic,
    slos: Sequence[Slo],
    *,
    qps: float,
    risk: float,
    seed: int,
    deadline: float,
    on_progress: Callable[[SloResult], None] = lambda _: None,
    should_give_up: Callable[[SloResult], bool] = lambda _: False,
    is_ours: bool = True,
) -> Attempt:
    """Sends traffic until there is a verdict or the deadline comes. Both callbacks get each look that has no verdict.

    Only a server that `is_ours` is known to be idle between our requests, and can be told from outside load.
    """
    start = time.monotonic()
    test = SequentialTest(slos, risk)
    started: list[Result] = []
    final_result: SloResult | None = None

    def on_result(_: Result) -> bool:
        """Feeds the test in order of arrival, up to the first request that is still open. Returns whether to stop."""
        nonlocal final_result
        while final_result is None and len(test.results) < len(started):
            oldest = started[len(test.results)]
            if oldest.error == UNFINISHED:
                break
            test.add(oldest)
            if not test.is_time_to_look:
                continue
            slo_result = test.look()
            if slo_result.verdict == "inconclusive":
                on_progress(slo_result)
            if slo_result.verdict != "inconclusive" or should_give_up(slo_result):
                final_result = slo_result
        return final_result is not None

    schedule = _schedule(traffic, slos, qps, seed, deadline, MAX_IDLE_S if is_ours else math.inf)
    others = OutsideLoad()
    interrupted = False
    try:
        if schedule:
            server.run(schedule, on_result, started)
    except KeyboardInterrupt:
        interrupted = True
    slo_result = final_result or test.look()
    duration_s = time.monotonic() - start
    outside_load = others.disturbance() if is_ours else None
    served = [result for result in test.results if not result.error]
    return Attempt(
        qps=qps,
        slo_result=slo_result,
        duration_s=duration_s,
        disturbance=outside_load or _client_lag(test.results, slo_result),
        given_up=final_result is not None and slo_result.verdict == "inconclusive",
        interrupted=interrupted,
        first_error=next((result.error for result in test.results if result.error), None),
        mean_input_len=fmean([result.input_tokens for result in served] or [0]),
        mean_output_len=fmean([result.output_tokens for result in served] or [0]),
    )


def _schedule(
    traffic: Traffic, slos: Sequence[Slo], qps: float, seed: int, deadline: float, max_idle_s: float
) -> Schedule | None:
    """Returns a schedule that runs until the deadline, or None if that has passed."""
    # Cutting pauses short adds to the rate, by at most about two requests for each `max_idle_s`.
    count = math.ceil((qps + 2 / max_idle_s) * (deadline - time.monotonic()))
    arrivals = traffic.arrivals(qps, max(2, min(count, MAX_REQUESTS)), seed)
    timeout_s = request_timeout_s(slos, list(itertools.islice(traffic.samples(seed), _SAMPLES_FOR_TIMEOUT)))
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        return None
    return Schedule(
        samples=traffic.samples(seed),
        arrivals=arrivals,
        drain_s=left_s - arrivals[-1],  # negative if there are arrivals to spare
        timeout_s=timeout_s,
        max_idle_s=max_idle_s,
    )


def _client_lag(results: Sequence[Result], slo_result: SloResult) -> str | None:
    """Describes the load client's lag, if that alone could explain a fail.

    Latency counts from when a request was due, so a slow client cannot cause a pass, nor a fail by more than its lag.
    """
    if slo_result.verdict != "fail":
        return None
    lag_s = Summary(results).send_lag_s
    if lag_s > MAX_SEND_LAG_S and all(each.measured_s - lag_s <= each.slo.limit_s for each in slo_result.evidence):
        return f"the load client fell {lag_s * 1e3:,.0f} ms behind its schedule"
    return None
