"""The step loop: one queue of steps in flight between the scheduler and an executor."""

from collections import deque
from concurrent.futures import Future

from tune.engine.config import EngineConfig
from tune.engine.core.scheduler import Plan, Scheduler
from tune.engine.protocol import Executor, NewTokens, Sampled


class Core:
    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self.info = info = executor.info
        self.scheduler = Scheduler(config.scheduler, info.num_blocks, info.block_size, config.cache.prefix_caching)
        self._executor = executor
        self._in_flight: deque[tuple[Plan, Future[Sampled]]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.requests or self._in_flight)

    def step(self) -> list[NewTokens]:
        """Fills the executor's queue, then commits the oldest step."""
        while len(self._in_flight) < self._executor.depth and (plan := self.scheduler.schedule()):
            self._launch(plan)
        if not self._in_flight:
            return []
        plan, sampled = self._in_flight.popleft()
        return self.scheduler.update(plan, sampled.result())

    def _launch(self, plan: Plan) -> None:
        step = [chunk for _, chunk in plan]
        try:
            self._executor.forward(step)
            self._in_flight.append((plan, self._executor.sample(step)))
        except BaseException:  # most often Ctrl-C in a notebook, which goes on to use the engine
            self.scheduler.abandon(plan)
            raise
