"""Sends requests when they are due, however the others fare."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import uvloop

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench import client
from tune.tuner.bench.client import Result
from tune.tuner.bench.target import Target
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

UNFINISHED, TIMED_OUT = "unfinished when the run ended", "timed out"


@dataclass(frozen=True)
class Schedule:
    """Without arrivals the loop is closed: a request is due as soon as there is room for it."""

    samples: Iterable[Sample]
    arrivals: Sequence[float] | None
    drain_s: float  # the wait after the last arrival; in a closed loop, after the latest chunk
    max_concurrency: int | None = None
    duration_s: float = math.inf  # of a closed loop's sending
    timeout_s: float | None = None  # of each request
    max_idle_s: float = math.inf  # once no request has been open for this long, all later arrivals move up


class Interrupted(KeyboardInterrupt):
    def __init__(self, results: list[Result]) -> None:
        super().__init__()
        self.results = results


class _Run:
    def __init__(
        self, target: Target, schedule: Schedule, on_result: Callable[[Result], bool], results: list[Result]
    ) -> None:
        self.results = results
        self._target, self._schedule, self._on_result = target, schedule, on_result
        self._prompts = Prompts(target.vocab_size)
        self._room = asyncio.Semaphore(schedule.max_concurrency or 2**30)
        self._num_ended, self._last_end = 0, time.perf_counter()

    async def run(self) -> None:
        schedule = self._schedule
        if not schedule.arrivals:
            asyncio.get_running_loop().call_later(schedule.drain_s, self._stop_if_silent)
        with contextlib.suppress(TimeoutError):
            limit_s = schedule.drain_s + schedule.arrivals[-1] if schedule.arrivals else None
            async with asyncio.timeout(limit_s) as self._limit, asyncio.TaskGroup() as self._requests:
                await (self._send_open(schedule.arrivals) if schedule.arrivals else self._send_closed())

    async def _send_open(self, arrivals: Sequence[float]) -> None:
        start = time.perf_counter()
        for offset, sample in zip(arrivals, self._schedule.samples, strict=False):
            body = self._target.body(sample, self._prompts)
            while (wait_s := start + offset - time.perf_counter()) > 0:
                if (patience_s := self._schedule.max_idle_s - self._idle_s()) <= 0:
                    start -= wait_s
                else:
                    await asyncio.sleep(max(min(wait_s, patience_s), 1e-3))  # timers count whole milliseconds
            self._requests.create_task(self._send_when_there_is_room(body, self._begin(sample, start + offset)))
            await asyncio.sleep(0)

    async def _send_closed(self) -> None:
        end = time.perf_counter() + self._schedule.duration_s
        for sample in self._schedule.samples:
            body = self._target.body(sample, self._prompts)
            await self._room.acquire()
            if (now := time.perf_counter()) > end:
                return
            self._requests.create_task(self._send(body, self._begin(sample, now)))
            await asyncio.sleep(0)

    def _idle_s(self) -> float:
        return time.perf_counter() - self._last_end if self._num_ended == len(self.results) else 0.0

    def _begin(self, sample: Sample, due: float) -> Result:
        self.results.append(Result(due, sent=due, error=UNFINISHED, sample=sample))
        return self.results[-1]

    async def _send_when_there_is_room(self, body: bytes, result: Result) -> None:
        result.held = self._room.locked()
        await self._room.acquire()
        await self._send(body, result)

    async def _send(self, body: bytes, result: Result) -> None:
        try:
            async with asyncio.timeout(self._schedule.timeout_s):
                await client.send(self._target, body, result)
        except TimeoutError:
            result.error, result.ended = TIMED_OUT, time.perf_counter()
        self._room.release()
        self._num_ended, self._last_end = self._num_ended + 1, time.perf_counter()
        if self._on_result(result):
            self._stop()

    def _stop_if_silent(self) -> None:
        latest = max(max(result.due, result.ended) for result in self.results) if self.results else 0
        if (left_s := latest + self._schedule.drain_s - time.perf_counter()) > 0:
            asyncio.get_running_loop().call_later(max(left_s, 1e-3), self._stop_if_silent)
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
    """The run ends early if `on_result` returns True. Ctrl-C raises Interrupted, with the requests that had ended.

    Each request joins `begun` when it is due, so that `on_result` can follow them in order of arrival.
    """
    run = _Run(target, schedule, on_result, [] if begun is None else begun)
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
    if error.startswith(("HTTP 401", "HTTP 403")):
        raise ConfigError(f"{target.url} refused the API key ({error}); set TUNE_API_KEY")
    raise EngineError(f"{target.url} failed a request of this workload: {error}")
