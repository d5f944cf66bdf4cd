"""The load generator. It sends each request when it is due, whatever has become of the earlier ones."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NoReturn

import uvloop

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench import client
from tune.tuner.bench.client import Result
from tune.tuner.bench.target import Target
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

# The errors of requests that the client gave up on.
UNFINISHED = "unfinished when the run ended"
TIMED_OUT = "timed out"

_MIN_SLEEP_S = 1e-3  # the event loop's timers count whole milliseconds
_UNLIMITED_CONCURRENCY = 2**30


@dataclass(frozen=True)
class Schedule:
    """The requests of one run, and when to send them.

    With `arrivals`, in seconds from the start, the loop is open. Without them it is closed: a request is due as soon
    as `max_concurrency` has a slot for it.
    """

    samples: Iterable[Sample]
    arrivals: Sequence[float] | None
    drain_s: float  # the wait after the last arrival; in a closed loop, after the latest chunk
    _: KW_ONLY
    max_concurrency: int | None = None
    duration_s: float = math.inf  # of a closed loop's sending
    timeout_s: float | None = None  # of each request
    max_idle_s: float = math.inf  # once no request has been open for this long, all later arrivals move up


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run. It carries the results of the requests that had ended."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__()
        self.results = results


class _LoadGenerator:
    """Sends one schedule, and gathers the results in order of arrival."""

    def __init__(
        self, target: Target, schedule: Schedule, on_result: Callable[[Result], bool], results: list[Result]
    ) -> None:
        self.results = results
        self._target = target
        self._schedule = schedule
        self._on_result = on_result
        self._prompts = Prompts(target.vocab_size)
        self._slots = asyncio.Semaphore(schedule.max_concurrency or _UNLIMITED_CONCURRENCY)
        self._num_ended = 0
        self._last_end = time.perf_counter()

    async def run(self) -> None:
        arrivals = self._schedule.arrivals
        if arrivals:
            limit_s = arrivals[-1] + self._schedule.drain_s
        else:
            limit_s = None
            asyncio.get_running_loop().call_later(self._schedule.drain_s, self._stop_if_silent)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s) as self._limit, asyncio.TaskGroup() as self._requests:
                if arrivals:
                    await self._send_open_loop(arrivals)
                else:
                    await self._send_closed_loop()

    async def _send_open_loop(self, arrivals: Sequence[float]) -> None:
        start = time.perf_counter()
        for offset_s, sample in zip(arrivals, self._schedule.samples, strict=False):
            body = self._target.body(sample, self._prompts)
            while (wait_s := start + offset_s - time.perf_counter()) > 0:
                idle_left_s = self._schedule.max_idle_s - self._idle_s()
                if idle_left_s <= 0:
                    start -= wait_s  # this arrival and all later ones move up
                else:
                    await asyncio.sleep(max(min(wait_s, idle_left_s), _MIN_SLEEP_S))
            result = self._begin(sample, start + offset_s)
            self._requests.create_task(self._send_once_a_slot_is_free(body, result))
            await asyncio.sleep(0)

    async def _send_closed_loop(self) -> None:
        end = time.perf_counter() + self._schedule.duration_s
        for sample in self._schedule.samples:
            body = self._target.body(sample, self._prompts)
            await self._slots.acquire()
            now = time.perf_counter()
            if now > end:
                return
            self._requests.create_task(self._send(body, self._begin(sample, now)))
            await asyncio.sleep(0)

    def _idle_s(self) -> float:
        """Returns how long no request has been open."""
        return time.perf_counter() - self._last_end if self._num_ended == len(self.results) else 0.0

    def _begin(self, sample: Sample, due: float) -> Result:
        result = Result(due, sent=due, error=UNFINISHED, sample=sample)
        self.results.append(result)
        return result

    async def _send_once_a_slot_is_free(self, body: bytes, result: Result) -> None:
        result.held = self._slots.locked()
        await self._slots.acquire()
        await self._send(body, result)

    async def _send(self, body: bytes, result: Result) -> None:
        try:
            async with asyncio.timeout(self._schedule.timeout_s):
                await client.send(self._target, body, result)
        except TimeoutError:
            result.error = TIMED_OUT
            result.ended = time.perf_counter()
        self._slots.release()
        self._num_ended += 1
        self._last_end = time.perf_counter()
        if self._on_result(result):
            self._stop()

    def _stop_if_silent(self) -> None:
        """Ends a closed loop once nothing has been sent or received for `drain_s`."""
        last_activity = max((max(result.due, result.ended) for result in self.results), default=0)
        left_s = last_activity + self._schedule.drain_s - time.perf_counter()
        if left_s > 0:
            asyncio.get_running_loop().call_later(max(left_s, _MIN_SLEEP_S), self._stop_if_silent)
        else:
            self._stop()

    def _stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # the run is already ending
            self._limit.reschedule(0)


def run_load(
    target: Target,
    schedule: Schedule,
    on_result: Callable[[Result], bool] = lambda _: False,
    begun: list[Result] | None = None,
) -> list[Result]:
    """Sends a schedule, and returns the results in order of arrival.

    `on_result` is called as each request ends, and ends the run early by returning True. Each request joins `begun`
    when it is due, so that `on_result` can follow them in order of arrival. Ctrl-C raises Interrupted.
    """
    run = _LoadGenerator(target, schedule, on_result, [] if begun is None else begun)
    try:
        uvloop.run(run.run())
    except KeyboardInterrupt:
        raise Interrupted([result for result in run.results if result.error != UNFINISHED]) from None
    end = time.perf_counter()
    if not schedule.arrivals and isinstance(schedule.samples, list):  # those never sent have failed too
        run.results += [Result(end, end, error=UNFINISHED) for _ in schedule.samples[len(run.results) :]]
    for result in run.results:
        if result.error == UNFINISHED:
            result.ended = end
    return run.results


def run_alone(target: Target, sample: Sample, timeout_s: float) -> Result:
    """Sends one request, and raises if the server fails it. One that runs out of time is returned."""
    (result,) = run_load(target, Schedule([sample], [0.0], timeout_s))
    if result.error and result.error != UNFINISHED:
        refuse(target, result.error)
    return result


def refuse(target: Target, error: str) -> NoReturn:
    """Raises the error that a command shows when the server fails a request."""
    if error.startswith(("HTTP 401", "HTTP 403")):
        raise ConfigError(f"{target.url} refused the API key ({error}); set TUNE_API_KEY")
    raise EngineError(f"{target.url} failed a request of this workload: {error}")
