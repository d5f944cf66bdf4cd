"""The executor whose one worker lives in the core's own process."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from tune.engine.protocol import Sampled, Steer, Step
from tune.engine.worker.runner import ModelRunner


class InlineExecutor:
    """The model runs on the caller's thread, unless the caller has other work: a hand-over costs two wake-ups."""

    depth = 1

    def __init__(self, runner: ModelRunner) -> None:
        self.info = runner.info
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "forward")
        self._forward: Future[None] | None = None

    def forward(self, step: Step, overlap: bool) -> None:
        self._finish_forward()  # of a step that was interrupted
        if overlap:
            self._forward = self._thread.submit(self._runner.forward, step)
        else:
            self._runner.forward(step)

    def sample(self, step: Step, steers: Mapping[int, Steer]) -> Future[Sampled]:
        self._finish_forward()
        result: Future[Sampled] = Future()
        result.set_result(self._runner.sample(step, steers))
        return result

    def _finish_forward(self) -> None:
        if self._forward is not None:
            self._forward.exception()  # waits; an interrupt leaves it to be waited for again
            finished, self._forward = self._forward, None
            finished.result()
