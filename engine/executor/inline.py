"""The executor whose one worker lives in the core's own process."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from tune.engine.config.schema import DeviceConfig
from tune.engine.steps import LogitsEdits, Step, StepResult
from tune.engine.worker.worker import Worker


class InlineExecutor:
    """An executor that calls its worker directly.

    The model runs on the caller's thread, since a hand-over costs two wake-ups. Only when the caller has work of its
    own to do meanwhile, such as grammar masks, does it run on another.
    """

    stages = 1

    def __init__(self, worker: Worker, settings: DeviceConfig) -> None:
        runner = worker.runner
        self.info = worker.info
        self.depth = settings.steps_in_flight(runner.device.is_queued)
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "forward")
        self._forward: Future[None] | None = None

    def forward(self, step: Step, overlap: bool) -> None:
        self._finish_forward()  # of a step that was interrupted
        if overlap and not self._runner.device.is_queued:
            self._forward = self._thread.submit(self._runner.forward, step)
        else:
            self._runner.forward(step)

    def sample(self, step: Step, edits: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        self._finish_forward()
        return self._runner.sample(step, edits)

    def _finish_forward(self) -> None:
        if self._forward is not None:
            self._forward.exception()  # waits; an interrupt leaves it to be waited for again
            finished, self._forward = self._forward, None
            finished.result()
