"""The load generator. It sends each request when it is due, whatever has become of the earlier ones.

Only a conversation's later turn waits for another request: it is due when the user has thought about the last answer.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NoReturn

import uvloop

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench import client
from tune.tuner.bench.client import Result
from tune.tuner.bench.conversation import Conversation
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
    as `max_concurrency` has a slot for it. A sample may be a conversation, of which these say when it begins.
    """

    samples: Iterable[Sample]
    arrivals: Sequence[float] | None
    drain_s: float  # the wait after the last arrival; in a closed loop, after the latest chunk
    _: KW_ONLY
    max_concurrency: int | None = None
    duration_s: float = math.inf  # of a closed loop's sending
    timeout_s: float | None = None  # of each request
    max_idle_s: float = math.inf  # once no request has been open for this long, all later arrivals move up
    finishes_conversations: bool = False  # or else no later turn is sent after the last conversation has begun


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
        self._conversation_numbers = itertools.count()
        # Of an open loop:
        self._start = 0.0  # from which the arrivals count
        self._queued: list[tuple[float, int, Conversation]] = []  # a heap of the turns to send, by their arrival
        self._num_awaited = 0  # answers that a later turn waits for
        self._wake = asyncio.Event()
        self._thinking_until = 0.0  # of a closed loop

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
        self._start = time.perf_counter()
        starts = zip(arrivals, self._schedule.samples, strict=False)
        self._queue_next_conversation(starts)
        while self._queued or self._num_awaited:
            wait_s = self._start + self._queued[0][0] - time.perf_counter() if self._queued else math.inf
            idle_left_s = self._schedule.max_idle_s - self._idle_s()
            if wait_s <= 0:
                offset_s, _, conversation = heapq.heappop(self._queued)
                result = self._begin(conversation, self._start + offset_s)
                self._num_awaited += conversation.goes_on
                self._requests.create_task(self._send_in_open_loop(conversation, result, arrivals[-1]))
                await asyncio.sleep(0)
                if result.turn == 0:
                    self._queue_next_conversation(starts)
            elif idle_left_s <= 0:
                self._start -= wait_s  # this arrival and all later ones move up
            else:
                await self._sleep_until_woken(min(wait_s, idle_left_s))

    def _queue_next_conversation(self, starts: Iterator[tuple[float, Sample]]) -> None:
        if start := next(starts, None):
            offset_s, sample = start
            conversation = self._conversation_of(sample)
            heapq.heappush(self._queued, (offset_s, conversation.number, conversation))

    async def _sleep_until_woken(self, most_s: float) -> None:
        self._wake.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(most_s, _MIN_SLEEP_S) if most_s < math.inf else None):
                await self._wake.wait()

    async def _send_in_open_loop(self, conversation: Conversation, result: Result, last_arrival_s: float) -> None:
        result.held = self._slots.locked()
        async with self._slots:
            await self._send(conversation.body, result)
        if not conversation.goes_on:
            return
        conversation.advance(result)
        offset_s = result.ended + conversation.sample.think_s - self._start
        if offset_s <= last_arrival_s or self._schedule.finishes_conversations:
            heapq.heappush(self._queued, (offset_s, conversation.number, conversation))
        if self._schedule.finishes_conversations:
            self._end_no_sooner_than(conversation.sample.think_s + self._schedule.drain_s)
        self._num_awaited -= 1
        self._wake.set()

    async def _send_closed_loop(self) -> None:
        end = time.perf_counter() + self._schedule.duration_s
        for sample in self._schedule.samples:
            conversation = self._conversation_of(sample)
            await self._slots.acquire()
            now = time.perf_counter()
            if now > end:
                return
            self._requests.create_task(self._send_in_closed_loop(conversation, self._begin(conversation, now), end))
            await asyncio.sleep(0)

    async def _send_in_closed_loop(self, conversation: Conversation, result: Result, end: float) -> None:
        """A conversation keeps its slot through all its turns, so that the slots count users."""
        await self._send(conversation.body, result)
        while conversation.goes_on:
            conversation.advance(result)
            due = result.ended + conversation.sample.think_s
            if due > end:
                break
            self._thinking_until = max(self._thinking_until, due)
            await asyncio.sleep(due - time.perf_counter())
            result = self._begin(conversation, time.perf_counter())
            await self._send(conversation.body, result)
        self._slots.release()

    def _conversation_of(self, sample: Sample) -> Conversation:
        return Conversation(self._target, self._prompts, sample, next(self._conversation_numbers))

    def _idle_s(self) -> float:
        """Returns how long no request has been open."""
        return time.perf_counter() - self._last_end if self._num_ended == len(self.results) else 0.0

    def _begin(self, conversation: Conversation, due: float) -> Result:
        result = Result(
            due,
            sent=due,
            error=UNFINISHED,
            sample=conversation.sample,
            conversation=conversation.number,
            turn=conversation.turn,
        )
        self.results.append(result)
        return result

    async def _send(self, body: bytes, result: Result) -> None:
        try:
            async with asyncio.timeout(self._schedule.timeout_s):
                await client.send(self._target, body, result)
        except TimeoutError:
            result.error = TIMED_OUT
            result.ended = time.perf_counter()
        self._num_ended += 1
        self._last_end = time.perf_counter()
        if self._on_result(result):
            self._stop()

    def _stop_if_silent(self) -> None:
        """Ends a closed loop once nothing has been sent or received for `drain_s`."""
        last_activity = max((max(result.due, result.ended) for result in self.results), default=0)
        left_s = max(last_activity, self._thinking_until) + self._schedule.drain_s - time.perf_counter()
        if left_s > 0:
            asyncio.get_running_loop().call_later(max(left_s, _MIN_SLEEP_S), self._stop_if_silent)
        else:
            self._stop()

    def _end_no_sooner_than(self, left_s: float) -> None:
        end = self._limit.when()
        if end:  # or else it is being stopped
            with contextlib.suppress(RuntimeError):  # the run is already ending
                self._limit.reschedule(max(end, asyncio.get_running_loop().time() + left_s))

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
        num_unsent = sum(len(sample.turns) for sample in schedule.samples) - len(run.results)
        run.results += [Result(end, end, error=UNFINISHED) for _ in range(num_unsent)]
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
