"""What single requests take on an idle server. No load can do better, so an SLO below this is out of reach."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Self

from msgspec import Struct, structs

from tune.engine.config.slo import Slo
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import UNFINISHED, Schedule, refuse
from tune.tuner.bench.metrics import latencies, percentile_of, rank_of
from tune.tuner.trial.server import TrialServer
from tune.tuner.trial.server_under_test import ServerUnderTest
from tune.tuner.workload.sample import Sample
from tune.tuner.workload.traffic import Traffic

# An SLO that is out of reach is reported soon: after this long, no further settings are started to try to meet it.
REFUSE_WITHIN_S = 30.0
_MAX_DURATION_S = 20.0  # of the measurement on one server
_NUM_SAMPLES = 300  # of the workload, among which requests of typical size are picked
_REQUESTS_PER_SLO = 4
_SHORT_ANSWER_LEN = 16  # enough for any metric but e2e
_OUTPUT_WEIGHT = 8  # alone, a token of output takes roughly as long as this many of a prompt


class IdleLatency(Struct, frozen=True, kw_only=True):
    """The best latencies of lone requests. Its fields are stored in studies, and are keys of a search's JSON."""

    measured_s: dict[str, float]  # by SLO name
    missed: list[str]  # the names of the SLOs that even these miss
    request_s: float  # of a whole request with an answer of average length
    cut_short: bool  # a request had not ended, so the figures are lower bounds


class OutOfReach(Exception):
    """An idle server misses an SLO with every setting that was tried."""

    def __init__(self, idle_latency: IdleLatency) -> None:
        super().__init__(idle_latency.missed)
        self.idle_latency = idle_latency

    @classmethod
    def with_best_of(cls, measured: Sequence[IdleLatency], slos: Sequence[Slo]) -> Self:
        return cls(min(measured, key=lambda each: max(each.measured_s[slo.name] / slo.limit_s for slo in slos)))


def undisturbed_idle_latency(
    trial_server: TrialServer, server: ServerUnderTest, traffic: Traffic, slos: Sequence[Slo], deadline: float
) -> IdleLatency:
    """Measures `server`, which `trial_server` runs, and repeats that if other programs disturb it."""
    allowed_s = min(_MAX_DURATION_S, deadline - time.monotonic())
    return trial_server.undisturbed(lambda: measure_idle_latency(server, traffic, slos, time.monotonic() + allowed_s))


def measure_idle_latency(
    server: ServerUnderTest, traffic: Traffic, slos: Sequence[Slo], deadline: float
) -> IdleLatency:
    """Takes the best of a few requests whose size lies at each SLO's percentile, so that it errs on the low side."""
    samples = list(itertools.islice(_lone_requests(traffic), _NUM_SAMPLES))
    best_s: dict[str, float] = {}
    all_results: list[Result] = []
    for slo in slos:
        left_s = deadline - time.monotonic()
        results = []
        if left_s > 0 or not all_results:
            results = _send_one_at_a_time(server, _typical_for(slo, samples), slo, max(left_s, 0.0))
        best_s[slo.name] = min((_latency_s(result, slo) for result in results), default=0.0)
        all_results += results
    mean_output_len = fmean(sample.output_len for sample in samples)
    return IdleLatency(
        measured_s=best_s,
        missed=[slo.name for slo in slos if best_s[slo.name] > slo.limit_s],
        request_s=min(_extrapolated_e2e_s(result, mean_output_len) for result in all_results),
        cut_short=any(not (result.input_tokens or result.output_tokens) for result in all_results),
    )


def _lone_requests(traffic: Traffic) -> Iterator[Sample]:
    """Yields the traffic's requests. A later turn has only what it adds, since its history would be cached."""
    for first in traffic.samples(0):
        yield structs.replace(first, later_turns=())
        for earlier, later in itertools.pairwise(first.turns):
            yield Sample(input_len=later.tokens_added_to(earlier), output_len=later.output_len)


def _typical_for(slo: Slo, samples: list[Sample]) -> list[Sample]:
    """Returns a few requests whose size lies just below the SLO's percentile."""
    output_weight = _OUTPUT_WEIGHT if slo.metric == "e2e" else 0
    by_size = sorted(samples, key=lambda sample: sample.input_len + output_weight * sample.output_len)
    percentile = slo.percentile if slo.percentile and slo.metric in ("ttft", "e2e") else 50
    # Two ranks lower than the percentile, to allow for sampling error.
    typical = by_size[: rank_of(percentile, len(by_size)) - 2][-_REQUESTS_PER_SLO:]
    if slo.metric == "e2e":
        return typical
    return [structs.replace(sample, output_len=min(sample.output_len, _SHORT_ANSWER_LEN)) for sample in typical]


def _send_one_at_a_time(server: ServerUnderTest, samples: list[Sample], slo: Slo, timeout_s: float) -> list[Result]:
    """Stops at the first request that meets the SLO. Returns those that ended, or else the first as far as it came."""
    started: list[Result] = []
    # All in one run, in which a shared prefix stays cached.
    schedule = Schedule(samples=samples, arrivals=[0.0] * len(samples), drain_s=timeout_s, max_concurrency=1)
    server.run(schedule, lambda result: bool(result.error) or _latency_s(result, slo) <= slo.limit_s, started)
    errors = [result.error for result in started if result.error and result.error != UNFINISHED]
    if errors:
        server.check()
        refuse(server.target, errors[0])
    # Latency counts from when a request was sent, and not while it waited for the one before it.
    ended = [replace(result, due=result.sent) for result in started if not result.error]
    return ended or [replace(result, error=None, chunks=result.chunks or [result.ended]) for result in started[:1]]


def _latency_s(result: Result, slo: Slo) -> float:
    return percentile_of(latencies(replace(result, due=result.sent), slo.metric) or [0.0], 50)


def _extrapolated_e2e_s(result: Result, output_len: float) -> float:
    """Returns what the request would have taken with an answer of `output_len` tokens."""
    first_token_at = result.chunks[0]
    num_tokens = result.output_tokens or len(result.chunks)
    tpot_s = (result.ended - first_token_at) / max(num_tokens - 1, 1)
    return first_token_at - result.due + tpot_s * (output_len - 1)
