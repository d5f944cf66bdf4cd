"""The step loop: one queue of steps in flight between the scheduler and an executor."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tune.engine.config.schema import EngineConfig
from tune.engine.core.logits_processor import LogitsProcessor
from tune.engine.core.request import Request
from tune.engine.core.scheduler import Plan, Scheduler, drafts_of
from tune.engine.core.speculation import NoSpeculation, Speculation
from tune.engine.core.transfers import NoTransfers, Transfers
from tune.engine.protocol import (
    Abort,
    Chunk,
    Connector,
    Constraint,
    CoreRequest,
    EngineLoad,
    Executor,
    LogitsEdits,
    NewRequest,
    NewTokens,
    ResetPrefixCache,
    Step,
    StepResult,
)

_MASKS_PER_STEP_S = 0.05


class _Steered(NamedTuple):
    first_draw: int
    request: Request
    steering: LogitsProcessor
    chunk: Chunk


@dataclass
class _Flight:
    plan: Plan
    step: Step
    steered: list[_Steered]
    result: Callable[[], StepResult] | None = None  # once its draws have started


class Core:
    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        speculation: Speculation | None = None,
        connector: Connector | None = None,
    ) -> None:
        self.info = info = executor.info
        self.scheduler = Scheduler(config, info)
        # By the latest call of `step`:
        self.launched: Plan = []
        self.committed: Plan = []
        self._executor, self._speculation = executor, speculation or NoSpeculation()
        self._transfers = Transfers(connector, config.cache.offload != "none") if connector else NoTransfers()
        self._speculation.attach(self.scheduler)
        self._transfers.attach(self.scheduler)
        self.scheduler.stages = executor.stages if self._speculation.may_share_a_pipeline else 1
        self._in_flight: deque[_Flight] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.requests or self._in_flight or self._transfers.is_busy)

    @property
    def load(self) -> EngineLoad:
        return self._transfers.counted_in(self.scheduler.load)

    def obey(self, order: CoreRequest, grammar: Constraint | None = None) -> None:
        """A request whose rules have a grammar comes with it compiled."""
        match order:
            case NewRequest(rules=rules):
                self.scheduler.add(
                    order, LogitsProcessor(order, rules, self.info.vocab_size, grammar) if rules else None
                )
                self._transfers.add(self.scheduler.requests[order.request_id])
            case Abort(request_id):
                self.scheduler.abort(request_id)
                self._transfers.abort(order)
            case ResetPrefixCache():
                self.scheduler.pool.forget()
                self._speculation.forget_prefixes()

    def step(self) -> list[NewTokens]:
        """Fills the executor's queue, then commits the oldest step."""
        flights, self.launched, self.committed = self._in_flight, [], []
        if handed_over := self._transfers.collect(wait=False):
            return handed_over
        try:
            while self._start_draws() and self._has_room() and (plan := self._schedule()):
                self._launch(plan)
        except BaseException:  # most often Ctrl-C in a notebook, which goes on to use the engine
            if flights and not flights[-1].result:
                self.scheduler.abandon(flights.pop().plan)
            raise
        if not flights:
            return self._transfers.collect(wait=True)
        assert flights[0].result
        sampled = flights[0].result()
        self.committed = flights.popleft().plan
        outputs = self.scheduler.update(self.committed, sampled)
        self._speculation.observe(self.committed)
        return self._transfers.observe(self.committed, outputs)

    def _schedule(self) -> Plan:
        plan = self.scheduler.schedule()
        self._transfers.start()  # before the forward pass, which may hold this thread
        return plan

    def _has_room(self) -> bool:
        may_overlap = self._speculation.may_run_ahead or self.scheduler.stages > 1
        return len(self._in_flight) < (self._executor.depth if may_overlap else 1)

    def _launch(self, plan: Plan) -> None:
        self._in_flight.append(flight := _Flight(plan, [chunk for _, chunk in plan], []))
        self.launched += plan
        self._speculation.add_drafts(plan, len(self._in_flight) - 1)
        first_draws = itertools.accumulate((chunk.num_logits for chunk in flight.step), initial=0)
        flight.steered = [
            _Steered(draw, request, request.steering, chunk)
            for (request, chunk), draw in zip(plan, first_draws, strict=False)
            if request.steering and chunk.num_logits
        ]
        self._executor.forward(flight.step, overlap=bool(flight.steered))

    def _start_draws(self) -> bool:
        """Starts those of the newest step, unless its masks depend on a token that is not yet committed."""
        if self._in_flight and not (flight := self._in_flight[-1]).result:
            steered = [each for each in flight.steered if not each.request.finish_reason]
            if any(each.request.num_awaited > 1 for each in steered):
                return False
            flight.result = self._executor.sample(flight.step, self._steer(steered))
        return True

    def _steer(self, steered: list[_Steered]) -> dict[int, LogitsEdits]:
        """All of a step waits for its masks. So the cheap ones go first, and once time is up the rest are put off."""
        steers, spent_s = dict[int, LogitsEdits](), 0.0
        for draw, request, steering, chunk in sorted(steered, key=lambda each: each.steering.cost_s):
            if spent_s > _MASKS_PER_STEP_S:
                self.scheduler.put_off(request)
            else:
                steers.update(enumerate(own := steering.steers(drafts_of(chunk)), draw))
                spent_s += steering.cost_s * len(own)
        return steers
