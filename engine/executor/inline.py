"""The executor whose one worker lives in the core's own process."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

from tune.engine.protocol import LogitsEdits, Step, StepResult
from tune.engine.worker.worker import Worker


class InlineExecutor:
    """The model runs on the caller's thread, unless that would hold up other work: a hand-over costs two wake-ups."""

    stages = 1

    def __init__(self, worker: Worker, async_scheduling: bool | Literal["auto"]) -> None:
        runner = worker.runner
        self.info = worker.info
        self.depth = 2 if (runner.device.is_queued if async_scheduling == "auto" else async_scheduling) else 1
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "forward")
        self._forward: Future[None] | None = None

    def forward(self, step: Step, overlap: bool) -> None:
        self._finish_forward()  # of a step that was interrupted
        if overlap and not self._runner.device.is_queued:
            self._forward = self._thread.submit(self._runner.forward, step)
        else:
            self._runner.forward(step)

    def sample(self, step: Step, steers: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        self._finish_forward()
        return self._runner.sample(step, steers)

    def _finish_forward(self) -> None:
        if self._forward is not None:
            self._forward.exception()  # waits; an interrupt leaves it to be waited for again
            finished, self._forward = self._forward, None
            finished.result()
