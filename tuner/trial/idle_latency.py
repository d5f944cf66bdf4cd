"""What single requests take on an idle server. No load can do better."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Self

from msgspec import Struct, structs

from tune.tuner.bench.client import Result
from tune.tuner.bench.load import UNFINISHED, Schedule, refuse
from tune.tuner.bench.metrics import latencies, percentile_of, rank_of
from tune.tuner.recipe.slo import Slo
from tune.tuner.trial.server import Server, TrialServer
from tune.tuner.workload.sample import Sample
from tune.tuner.workload.traffic import Traffic

FLOOR_S = 20.0  # for the floor of one server
REFUSE_WITHIN_S = 30.0  # after this, no other settings are started in search of a lower floor
_DRAWN, _TRIES, _SHORT_ANSWER = 300, 4, 16
_OUTPUT_WEIGHT = 8  # alone, a token of output takes roughly as long as this many of a prompt


class IdleLatency(Struct, frozen=True):
    measured_s: dict[str, float]  # by SLO name
    missed: list[str]
    request_s: float
    cut_short: bool  # a request had not ended, so the figures are lower bounds


class OutOfReach(Exception):
    """An idle server misses an SLO with every setting that was tried."""

    def __init__(self, floor: IdleLatency) -> None:
        super().__init__(floor.missed)
        self.floor = floor

    @classmethod
    def with_best_of(cls, floors: Sequence[IdleLatency], slos: Sequence[Slo]) -> Self:
        return cls(min(floors, key=lambda floor: max(floor.measured_s[slo.name] / slo.limit_s for slo in slos)))


def undisturbed_floor(
    stage: TrialServer, server: Server, traffic: Traffic, slos: Sequence[Slo], deadline: float
) -> IdleLatency:
    allowed_s = min(FLOOR_S, deadline - time.monotonic())
    return stage.undisturbed(lambda: measure_floor(server, traffic, slos, time.monotonic() + allowed_s))


def measure_floor(server: Server, traffic: Traffic, slos: Sequence[Slo], deadline: float) -> IdleLatency:
    """Takes the best of a few requests whose size lies at each SLO's percentile, so that it errs on the low side."""
    drawn = list(itertools.islice(traffic.samples(0), _DRAWN))
    best: dict[str, float] = {}
    results: list[Result] = []
    for slo in slos:
        samples, begun = _typical(drawn, slo), list[Result]()

        def is_enough(result: Result, slo: Slo = slo) -> bool:
            return bool(result.error) or _figure(result, slo) <= slo.limit_s

        if (left_s := deadline - time.monotonic()) > 0 or not results:
            # One after the other in one run, in which a shared prefix stays cached.
            server.run(Schedule(samples, [0.0] * len(samples), max(left_s, 0.0), max_concurrency=1), is_enough, begun)
        tried = _as_if_alone(server, begun)
        best[slo.name] = min((_figure(result, slo) for result in tried), default=0.0)
        results += tried
    missed = [slo.name for slo in slos if best[slo.name] > slo.limit_s]
    request_s = min(_whole_s(result, fmean(sample.output_len for sample in drawn)) for result in results)
    return IdleLatency(best, missed, request_s, any(not result.output_tokens for result in results))


def _typical(drawn: list[Sample], slo: Slo) -> list[Sample]:
    weight = _OUTPUT_WEIGHT * (slo.metric == "e2e")
    by_size = sorted(drawn, key=lambda sample: sample.input_len + weight * sample.output_len)
    percentile = slo.percentile if slo.percentile and slo.metric in ("ttft", "e2e") else 50
    # Two ranks lower than the percentile, for the luck of the draw.
    typical = by_size[: rank_of(percentile, len(by_size)) - 2][-_TRIES:]
    if slo.metric == "e2e":
        return typical
    return [structs.replace(sample, output_len=min(sample.output_len, _SHORT_ANSWER)) for sample in typical]


def _whole_s(result: Result, output_len: float) -> float:
    """Returns what the request would have taken with so long an answer."""
    first, tokens = result.chunks[0], result.output_tokens or len(result.chunks)
    return first - result.due + (result.ended - first) / max(tokens - 1, 1) * (output_len - 1)


def _as_if_alone(server: Server, begun: list[Result]) -> list[Result]:
    """Returns the requests that ended; or else the first, as far as it came."""
    if error := next((result.error for result in begun if result.error not in (None, UNFINISHED)), None):
        server.check()
        refuse(server.target, error)
    if ended := [replace(result, due=result.sent) for result in begun if not result.error]:
        return ended
    return [replace(result, error=None, chunks=result.chunks or [result.ended]) for result in begun[:1]]


def _figure(result: Result, slo: Slo) -> float:
    return percentile_of(latencies(replace(result, due=result.sent), slo.metric) or [0.0], 50)
