"""The step loop: one queue of steps in flight between the scheduler and an executor."""

from collections import deque
from concurrent.futures import Future

from tune.engine.config import EngineConfig
from tune.engine.core.scheduler import Plan, Scheduler
from tune.engine.core.steering import Steering
from tune.engine.protocol import (
    Abort,
    Chunk,
    Constraint,
    Executor,
    NewRequest,
    NewTokens,
    Order,
    ResetPrefixCache,
    Sampled,
    Steer,
    Step,
)

_MASKS_PER_STEP_S = 0.05


class Core:
    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self.info = info = executor.info
        self.scheduler = Scheduler(config.scheduler, info.num_blocks, info.block_size, config.cache.prefix_caching)
        self.committed: Plan = []  # by the latest call of `step`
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
            self.committed = []
            return []
        self.committed, sampled = self._in_flight.popleft()
        return self.scheduler.update(self.committed, sampled.result())

    def _launch(self, plan: Plan) -> None:
        step = [chunk for _, chunk in plan]
        steered = [(request.steering, chunk) for request, chunk in plan if request.steering and chunk.num_logits]
        try:
            self._executor.forward(step, overlap=bool(steered))
            steers = _steer(steered, step) if steered else {}
            self._in_flight.append((plan, self._executor.sample(step, steers)))
        except BaseException:  # most often Ctrl-C in a notebook, which goes on to use the engine
            self.scheduler.abandon(plan)
            raise


def _steer(steered: list[tuple[Steering, Chunk]], step: Step) -> dict[int, Steer]:
    """All of a step waits for its masks. So the cheap ones go first, and once time is up the rest draw nothing."""
    steer_of_row, spent_s = {}, 0.0
    for steering, chunk in sorted(steered, key=lambda pair: pair[0].cost_s):
        if spent_s > _MASKS_PER_STEP_S:
            chunk.num_logits = 0
        else:
            steer_of_row[chunk.row] = steering.steer()
            spent_s += steering.cost_s
    drawing = (chunk.row for chunk in step if chunk.num_logits)
    return {draw: steer_of_row[row] for draw, row in enumerate(drawing) if row in steer_of_row}
