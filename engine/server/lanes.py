"""Threads that parse and tokenize bodies while the event loop goes on. A body waits only for others of its size."""

import asyncio
import bisect
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tune.engine.errors import RequestError

# The most work in each lane but the last, in bytes of text. One thread each bounds the memory that the work takes.
_LANE_BOUNDS = (64 << 10, 1 << 20)
_BYTES_PER_VALUE = 32  # a prompt or a message takes as long as so much text
# Parsing a large body holds the interpreter's lock. Between two, the event loop has time for a small request.
_BREATH_S = 0.02

_Result = TypeVar("_Result")


class Lanes:
    def __init__(self) -> None:
        self._threads = [ThreadPoolExecutor(1, f"lane-{lane}") for lane in range(len(_LANE_BOUNDS) + 1)]

    async def run(self, body: bytes, work: Callable[[], _Result]) -> _Result:
        size = len(body)
        if size <= _LANE_BOUNDS[-1]:
            size += _BYTES_PER_VALUE * sum(map(body.count, (b'"', b"[", b"{")))
        lane = bisect.bisect_left(_LANE_BOUNDS, size)
        loop = asyncio.get_running_loop()
        result = await loop.run_in_executor(self._threads[lane], _attempt, work, lane == len(_LANE_BOUNDS))
        if isinstance(result, RequestError):
            raise result
        return result


def _attempt(work: Callable[[], _Result], is_large: bool) -> _Result | RequestError:
    """A refusal loses its traceback, which would keep all that was parsed alive."""
    try:
        return work()
    except RequestError as error:
        refusal = type(error)(error.field, error.reason)
    finally:
        if is_large:
            _give_back_memory()
            time.sleep(_BREATH_S)
    return refusal


def _give_back_memory() -> None:
    """glibc keeps what a thread has freed for that thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
