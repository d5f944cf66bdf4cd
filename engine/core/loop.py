"""The step loop: one queue of steps in flight between the scheduler and an executor."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tune.engine.config import EngineConfig
from tune.engine.core.request import Request
from tune.engine.core.scheduler import Plan, Scheduler
from tune.engine.core.steering import Steering
from tune.engine.protocol import (
    Abort,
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


@dataclass
class _Flight:
    plan: Plan
    step: Step
    steered: list[tuple[int, Request, Steering]]  # with the number of the draw
    result: Callable[[], Sampled] | None = None  # once its draws have started


class Core:
    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self.info = info = executor.info
        self.scheduler = Scheduler(config.scheduler, info.num_blocks, info.block_size, config.cache.prefix_caching)
        # By the latest call of `step`:
        self.launched: Plan = []
        self.committed: Plan = []
        self._executor = executor
        self._in_flight: deque[_Flight] = deque()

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
        flights, self.launched, self.committed = self._in_flight, [], []
        try:
            while self._start_draws() and len(flights) < self._executor.depth and (plan := self.scheduler.schedule()):
                self._launch(plan)
        except BaseException:  # most often Ctrl-C in a notebook, which goes on to use the engine
            if flights and not flights[-1].result:
                self.scheduler.abandon(flights.pop().plan)
            raise
        if not flights:
            return []
        assert flights[0].result
        sampled = flights[0].result()
        self.committed = flights.popleft().plan
        return self.scheduler.update(self.committed, sampled)

    def _launch(self, plan: Plan) -> None:
        drawing = [request for request, chunk in plan if chunk.num_logits]
        steered = [(draw, request, request.steering) for draw, request in enumerate(drawing) if request.steering]
        self._in_flight.append(flight := _Flight(plan, [chunk for _, chunk in plan], steered))
        self.launched += plan
        self._executor.forward(flight.step, overlap=bool(steered))

    def _start_draws(self) -> bool:
        """Starts those of the newest step, unless its masks depend on a token that is not yet committed."""
        if self._in_flight and not (flight := self._in_flight[-1]).result:
            steered = [each for each in flight.steered if not each[1].finish_reason]
            if any(request.num_awaited > 1 for _, request, _ in steered):
                return False
            flight.result = self._executor.sample(flight.step, self._steer(steered))
        return True

    def _steer(self, steered: list[tuple[int, Request, Steering]]) -> dict[int, Steer]:
        """All of a step waits for its masks. So the cheap ones go first, and once time is up the rest are put off."""
        steers, spent_s = {}, 0.0
        for draw, request, steering in sorted(steered, key=lambda each: each[2].cost_s):
            if spent_s > _MASKS_PER_STEP_S:
                self.scheduler.put_off(request)
            else:
                steers[draw] = steering.steer()
                spent_s += steering.cost_s
        return steers
