"""Open-loop load: each request goes out when it is due, however the others fare."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence

import uvloop

from tune.engine.errors import EngineError
from tune.tuner.bench import client
from tune.tuner.bench.client import Result
from tune.tuner.bench.target import Target
from tune.tuner.recipe.schema import Workload

UNFINISHED = "unfinished when the run ended"


def run_load(
    target: Target,
    workload: Workload,
    arrivals: Sequence[float],
    drain_s: float,
    on_result: Callable[[Result], bool] = lambda _: False,
) -> list[Result]:
    """Sends at the given seconds, then waits up to `drain_s`. The run ends early if `on_result` returns True."""
    next_body = target.random_bodies(workload)
    results: list[Result] = []

    async def request(body: bytes, result: Result, limit: asyncio.Timeout) -> None:
        await client.send(target, body, result)
        if on_result(result) and not limit.expired():
            limit.reschedule(0)

    async def run() -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(arrivals[-1] + drain_s) as limit, asyncio.TaskGroup() as requests:
                start = time.perf_counter()
                for offset in arrivals:
                    body = next_body()
                    while (wait_s := start + offset - time.perf_counter()) > 0:
                        await asyncio.sleep(max(wait_s, 1e-3))  # the loop's timers count whole milliseconds
                    results.append(Result(start + offset, sent=start + offset, error=UNFINISHED))
                    requests.create_task(request(body, results[-1], limit))
                    await asyncio.sleep(0)

    uvloop.run(run())
    end = time.perf_counter()
    for result in results:
        if result.error == UNFINISHED:
            result.ended = end
    return results


def run_alone(target: Target, workload: Workload, timeout_s: float) -> Result:
    """Sends one request, and raises if the server fails it. One that runs out of time is returned."""
    (result,) = run_load(target, workload, [0.0], timeout_s)
    if result.error and result.error != UNFINISHED:
        raise EngineError(f"the server failed a request of this workload: {result.error}")
    return result
