"""The serving benchmark: load on a server at one rate, or at a series of rates."""

import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench.acceptance import Acceptance
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import Interrupted, Schedule, refuse, run_alone, run_load
from tune.tuner.bench.metrics import round_down
from tune.tuner.bench.reporter import BenchReporter
from tune.tuner.bench.summary import Summary, SummaryOptions
from tune.tuner.bench.target import Target
from tune.tuner.workload.arrivals import MAX_REQUESTS, arrival_times, arrivals_within, conversation_rate
from tune.tuner.workload.conversations import first_requests, thinking_at_most
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.sample import Sample

_DEFAULT_DURATION_S = 30.0
_SWEEP_SHARES = (0.1, 0.3, 0.5, 0.7, 0.85, 1.0, 1.2)  # of the saturated rate
_MIN_SWEEP_REQUESTS = 10  # at each rate
_NOTABLY_LIGHT = 0.8  # of the rate that was asked for
_WARM_UP_TOKENS = 4  # of output, at most
# If the first request to end has one of these, the key or the route is wrong, and all others would fail too.
_FATAL_ERRORS = ("HTTP 401", "HTTP 403", "HTTP 404")


@dataclass(frozen=True, kw_only=True)
class LoadSpec:
    """The load that a user asks for: a rate, and a number of requests or a duration."""

    qps: float | None  # inf is a closed loop; None replays a trace at its own times
    num_prompts: int | None = None
    duration_s: float | None = None
    drain_s: float = 30.0
    max_concurrency: int | None = None
    speed: float = 1.0  # of a replay
    seed: int = 0
    max_think_s: float = math.inf
    once: bool = False  # the run also ends when its file runs out

    def check(self, burstiness: float) -> None:
        """Refuses a load that cannot be sent, before a server is started for it."""
        for flag, value in (("--qps", self.qps), ("--speed", self.speed)):
            if value is not None and not value > 0:
                raise ConfigError(f"{flag} must be above 0, got {value:g}")
        if self.num_prompts is not None and self.duration_s is not None:
            raise ConfigError("give --num-prompts or --duration, not both")
        if self.qps == math.inf and not (self.num_prompts or self.max_concurrency):
            raise ConfigError("--qps inf sends everything at once, so it needs --num-prompts or --max-concurrency")
        if self.once and self.duration_s is not None:
            raise ConfigError("--no-oversample limits --num-prompts, and does not go with --duration")
        if self.qps is not None and not self.once:
            self._arrivals(self.qps, burstiness)  # raises if they are too many

    def schedule(self, dataset: Dataset, burstiness: float, context_len: int | None) -> Schedule:
        """Picks the requests and their arrivals."""
        if self.qps is None:
            return self._replay_schedule(dataset, context_len)
        drawn = dataset.draw(self.seed, context_len, once=self.once)
        samples = (thinking_at_most(each, self.max_think_s) for each in drawn)
        if self.once:
            return self._one_pass_schedule(samples, self.qps, burstiness)
        arrivals = self._arrivals(self.qps, burstiness)
        count = len(arrivals) if arrivals else self.num_prompts
        if count:
            chosen = first_requests(samples, count)
            if arrivals and len(chosen) < count:
                arrivals = arrival_times(conversation_rate(self.qps, chosen), burstiness, len(chosen), self.seed)
            return self._schedule_of(chosen, arrivals)
        return Schedule(
            samples=itertools.islice(samples, MAX_REQUESTS),
            arrivals=None,
            drain_s=self.drain_s,
            max_concurrency=self.max_concurrency,
            duration_s=self.duration_s or _DEFAULT_DURATION_S,
        )

    def _one_pass_schedule(self, samples: Iterable[Sample], qps: float, burstiness: float) -> Schedule:
        rows = first_requests(samples, self.num_prompts or MAX_REQUESTS)
        if math.isinf(qps):
            return self._schedule_of(rows, None)
        return self._schedule_of(rows, arrival_times(conversation_rate(qps, rows), burstiness, len(rows), self.seed))

    def _replay_schedule(self, dataset: Dataset, context_len: int | None) -> Schedule:
        until_s = (self.duration_s or math.inf) * self.speed
        rows = first_requests(dataset.replay(context_len, until_s), self.num_prompts or sys.maxsize)
        first_s = rows[0].time_s or 0
        arrivals = [((row.time_s or 0) - first_s) / self.speed for row in rows]
        return self._schedule_of(rows, arrivals)

    def _schedule_of(self, samples: list[Sample], arrivals: list[float] | None) -> Schedule:
        return Schedule(
            samples, arrivals, self.drain_s, max_concurrency=self.max_concurrency, finishes_conversations=True
        )

    def _arrivals(self, qps: float, burstiness: float) -> list[float] | None:
        if math.isinf(qps):
            return None
        if self.num_prompts:
            return arrival_times(qps, burstiness, self.num_prompts, self.seed)
        return arrivals_within(qps, burstiness, self.duration_s or _DEFAULT_DURATION_S, self.seed)


@dataclass(frozen=True, kw_only=True)
class ServingBenchmark:
    """Measures one server with the requests of one dataset."""

    target: Target
    dataset: Dataset
    burstiness: float
    options: SummaryOptions
    reporter: BenchReporter

    def warm_up(self, count: int, timeout_s: float) -> None:
        """Sends a few short requests, one at a time. That also shows at once if the server refuses their kind."""
        for sample in itertools.islice(self.dataset.draw(0, self.target.context_len), count):
            output_len = min(sample.output_len, _WARM_UP_TOKENS)
            shortened = msgspec.structs.replace(sample, output_len=output_len, later_turns=())
            run_alone(self.target, shortened, timeout_s)

    def measure(self, load: LoadSpec) -> Summary:
        """Sends one load. After Ctrl-C, the summary covers the requests that had ended."""
        schedule = load.schedule(self.dataset, self.burstiness, self.target.context_len)
        count = sum(len(each.turns) for each in schedule.samples) if isinstance(schedule.samples, list) else None
        amount = f"{count:,} requests" if count else f"for {schedule.duration_s:g} s,"
        pace = f"over {schedule.arrivals[-1]:,.0f} s" if schedule.arrivals else "as fast as they are taken"
        self.reporter.note(f"Sending {amount} {pace}")

        acceptance_before = Acceptance.of_server(self.target)
        results, interrupted = self._send(schedule, count)
        summary = Summary(
            results,
            options=self.options,
            closed_loop=schedule.arrivals is None,
            interrupted=interrupted,
            num_too_long=self.dataset.num_too_long,
            acceptance=Acceptance.of_server(self.target).since(acceptance_before),
        )
        is_at_a_rate = self.dataset.has_conversations and schedule.arrivals and not interrupted
        if is_at_a_rate and load.qps and summary.offered_qps < _NOTABLY_LIGHT * load.qps:
            self.reporter.note(
                f"The run offered only {summary.offered_qps:.3g} of {load.qps:g} requests/s, since it is short against "
                "its conversations. Make it longer."
            )
        return summary

    def sweep(self, load: LoadSpec, rates: Sequence[float] | None, saturating_concurrency: int) -> list[Summary]:
        """Measures `load` at each rate.

        Without `rates`, it first finds the saturated rate, which is that of a closed loop of `saturating_concurrency`
        requests. It then climbs through shares of that rate until the server is overloaded.
        """
        points: list[Summary] = []
        try:
            for qps in rates or self._rates_up_to_saturation(load, saturating_concurrency):
                count = load.num_prompts or max(_MIN_SWEEP_REQUESTS, round(qps * (load.duration_s or 0)))
                count = max(2, count)  # one request has no rate
                point = self.measure(replace(load, qps=qps, num_prompts=count, duration_s=None))
                points.append(point)
                if point.interrupted or (point.overloaded and not rates):
                    break
        except KeyboardInterrupt:
            if not points:
                raise
            points[-1].interrupted = True
        return points

    def _send(self, schedule: Schedule, count: int | None) -> tuple[list[Result], bool]:
        """Returns the results, and whether Ctrl-C cut the run short."""
        ended: list[Result] = []
        interrupted = False
        with self.reporter.progress("Requests", count) as advance:

            def on_result(result: Result) -> bool:
                advance()
                ended.append(result)
                return _is_fatal(ended[0])

            try:
                results = run_load(self.target, schedule, on_result)
            except Interrupted as interruption:
                if not interruption.results:
                    raise
                results = interruption.results
                interrupted = True
        if ended and _is_fatal(ended[0]):
            refuse(self.target, str(ended[0].error))
        return results, interrupted

    def _rates_up_to_saturation(self, load: LoadSpec, concurrency: int) -> list[float]:
        self.reporter.note("Finding the saturated rate")
        concurrency = load.max_concurrency or concurrency
        # A user who thinks would hold one of the loop's slots, and leave the server idle.
        saturated = self.measure(replace(load, qps=math.inf, max_concurrency=concurrency, max_think_s=0.0))
        if saturated.interrupted:
            raise KeyboardInterrupt
        if not saturated.completed:
            raise EngineError(f"no request completed: {next(iter(saturated.failures))}")
        return [round_down(share * saturated.served_qps) for share in _SWEEP_SHARES]


def _is_fatal(result: Result) -> bool:
    return result.error is not None and result.error.startswith(_FATAL_ERRORS)
