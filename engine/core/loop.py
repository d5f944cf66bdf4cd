"""The step loop: one queue of steps in flight between the scheduler and an executor."""

from collections import deque
from concurrent.futures import Future

from tune.engine.config import EngineConfig
from tune.engine.core.scheduler import Plan, Scheduler
from tune.engine.core.steering import Steering
from tune.engine.protocol import Abort, Constraint, Executor, NewRequest, NewTokens, Order, ResetPrefixCache, Sampled


class Core:
    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self.info = info = executor.info
        self.scheduler = Scheduler(config.scheduler, info.num_blocks, info.block_size, config.cache.prefix_caching)
        self._executor = executor
        self._in_flight: deque[tuple[Plan, Future[Sampled]]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.requests or self._in_flight)

    def obey(self, order: Order, grammar: Constraint | None = None) -> None:
        """A request whose rules have a grammar comes with it compiled."""
        match order:
            case NewRequest(rules=rules):
                self.scheduler.add(order, Steering(order, rules, self.info.vocab_size, grammar) if rules else None)
            case Abort(request_id):
                self.scheduler.abort(request_id)
            case ResetPrefixCache():
                self.scheduler.pool.forget()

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
        drawing = (request for request, chunk in plan if chunk.num_logits)
        steered = {draw: request.steering for draw, request in enumerate(drawing) if request.steering}
        try:
            self._executor.forward(step, overlap=bool(steered))
            steers = {draw: steering.steer() for draw, steering in steered.items()}
            self._in_flight.append((plan, self._executor.sample(step, steers)))
        except BaseException:  # most often Ctrl-C in a notebook, which goes on to use the engine
            self.scheduler.abandon(plan)
            raise
