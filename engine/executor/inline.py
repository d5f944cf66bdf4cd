"""The executor whose one worker lives in the core's own process."""

from concurrent.futures import Future

from tune.engine.protocol import Sampled, Step
from tune.engine.worker.runner import ModelRunner


class InlineExecutor:
    depth = 1

    def __init__(self, runner: ModelRunner) -> None:
        self.info = runner.info
        self._runner = runner

    def forward(self, step: Step) -> None:
        self._runner.forward(step)

    def sample(self, step: Step) -> Future[Sampled]:
        result: Future[Sampled] = Future()
        result.set_result(self._runner.sample(step))
        return result
