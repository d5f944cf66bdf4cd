"""A limit on the CPU time of a chat template. Some look through all messages for each message."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CALLS_PER_CHECK = 1024


class OutOfTime(BaseException):
    """Ends the code under a deadline. It is no Exception, so that nothing on the way takes it for the template's."""


@contextmanager
def cpu_deadline(limit_s: float) -> Iterator[None]:
    """Raises OutOfTime inside the block. Jinja cannot be interrupted, so this watches the thread's function calls."""
    deadline = time.thread_time() + limit_s
    num_calls = 0

    def on_call(*_: object) -> None:
        nonlocal num_calls
        num_calls += 1
        if num_calls % _CALLS_PER_CHECK == 0 and time.thread_time() > deadline:
            raise OutOfTime

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
