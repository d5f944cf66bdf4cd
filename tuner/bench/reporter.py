"""How a benchmark tells its caller what it is doing."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol


class BenchReporter(Protocol):
    """Receives a running benchmark's messages and progress. The commands pass one that prints them."""

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def progress(self, label: str, total: int | None) -> AbstractContextManager[Callable[[], None]]:
        """Opens a progress bar. The function that it yields counts one item as done."""
