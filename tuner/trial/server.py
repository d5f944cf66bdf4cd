"""The one server that a search runs at a time. It is restarted only for settings that cannot change live."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

from tune.engine.config.schema import CEILINGS, SchedulerConfig
from tune.engine.errors import ConfigError, EngineError, NotEnoughMemory
from tune.engine.protocol import TimedStep
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import Schedule, run_alone, run_load
from tune.tuner.bench.target import CHAT, COMPLETIONS, Target, connect
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.supervisor.engine_control import EngineControl
from tune.tuner.deploy.temporary import deploy, on_free_port
from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.space import Settings, Space, is_live
from tune.tuner.trial import outside_load as outside
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.sample import Sample

_PATIENCE_S = 60.0
_MAX_DISTURBANCES = 5  # of one measurement

_Figure = TypeVar("_Figure")


@dataclass(frozen=True)
class Server:
    target: Target
    engine: EngineControl | None = None
    check: Callable[[], None] = lambda: None  # raises if it has died

    def run(
        self,
        schedule: Schedule,
        on_result: Callable[[Result], bool] = lambda _: False,
        begun: list[Result] | None = None,
    ) -> list[Result]:
        gc.collect()
        gc.freeze()  # or a full collection in this process would make requests late
        try:
            return run_load(self.target, schedule, on_result, begun)
        finally:
            gc.unfreeze()

    def settle(self, deadline: float) -> None:
        """Waits out what an earlier run left behind, warms a new server up, and forgets both."""
        timeout_s = min(max(0.0, deadline - time.monotonic()), _PATIENCE_S)
        if run_alone(self.target, Sample(8, 2), timeout_s).error and timeout_s == _PATIENCE_S:
            raise EngineError(f"{self.target.url} did not answer a request for two tokens in {_PATIENCE_S:.0f} s")
        self.take_timings()

    def take_timings(self) -> list[TimedStep]:
        return self.engine.take_timings() if self.engine else []


def reach(url: str, recipe: Recipe, dataset: Dataset, model: str | None = None) -> Target:
    return connect(url, recipe, CHAT if dataset.has_messages else COMPLETIONS, model)


class TrialServer:
    def __init__(
        self,
        recipe: Recipe,
        dataset: Dataset,
        space: Space,
        deadline: float = math.inf,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.lost_s = 0.0  # to measurements that were disturbed, and to the waits after them
        self._note = note
        self.starts, self.startup_s = 0, 0.0
        self._recipe, self._dataset, self._deadline = on_free_port(recipe), dataset, deadline
        self._ceilings = {name: max(space.own[name], *space.choices[name]) for name in CEILINGS if name in space.own}
        self._running = ExitStack()
        self._current: tuple[Settings, Server] | None = None  # with the settings that it was started with

    def serve(self, settings: Settings, exactly: bool = False) -> Server:
        """A server that is started `exactly` is what `tune up` would run. Others leave room for the whole space."""
        if self._current is None or self.restart_s(settings, exactly) or not self._is_alive():
            ceilings = {name: max(ceiling, settings[name]) for name, ceiling in self._ceilings.items()}
            roomy = settings if exactly else settings | ceilings
            try:
                self._start(roomy)
            except EngineError:
                if roomy == settings:
                    raise
                self._start(settings)
        assert self._current
        server = self._current[1]
        if server.engine:
            server.engine.set_limits(self._recipe.changed(settings).scheduler)
        server.settle(self._deadline)
        return server

    def undisturbed(self, measure: Callable[[], _Figure]) -> _Figure:
        """Runs a measurement on the running server, and again once the machine is quiet if other programs disturbed it.

        Raises Disturbed if the time runs out. Without a deadline, it waits for a minute.
        """
        assert self._current
        server, first_start = self._current[1], time.monotonic()
        latest = self._deadline if math.isfinite(self._deadline) else first_start + _PATIENCE_S
        for _ in range(_MAX_DISTURBANCES):
            start, others = time.monotonic(), outside.OutsideLoad()
            figure = measure()
            duration_s = time.monotonic() - start
            if not (disturbance := others.disturbance()):
                self.lost_s += start - first_start
                return figure
            self._note(f"A measurement does not count, since {disturbance}. Waiting for quiet.")
            if not outside.wait_for_quiet(latest - duration_s):
                break
            server.settle(self._deadline)
        raise outside.Disturbed(disturbance)

    def widest_limits(self) -> SchedulerConfig:
        """Of the running engine."""
        assert self._current
        return self._recipe.changed(self._current[0] | {"scheduler.long_prefill_token_threshold": 0}).scheduler

    def restart_s(self, settings: Settings, exactly: bool = False) -> float:
        """Returns about how long `serve` would take to start a server, or 0 if it need not."""
        if self._current is None:
            return self.startup_s
        started = self._current[0]
        differing = (name for name in settings if settings[name] != started[name])
        fits = all(
            is_live(name) and not exactly and (name not in CEILINGS or settings[name] < started[name])
            for name in differing
        )
        return 0.0 if fits else self.startup_s

    def close(self) -> None:
        self._current = None
        self._running.close()

    def _start(self, settings: Settings) -> None:
        """The first server takes what time it needs. A later one that hangs must not use up the budget."""
        self.close()
        began, recipe = time.monotonic(), self._recipe.changed(settings)
        deadline = min(self._deadline, began + _PATIENCE_S + 3 * self.startup_s) if self.startup_s else math.inf
        self.starts += 1
        try:
            deployment = self._running.enter_context(deploy(recipe, lambda _: None, deadline=deadline))
            target = reach(deployment.url, recipe, self._dataset)
        except (ConfigError, EngineError) as error:
            self.close()
            if self.startup_s or type(error) not in (NotEnoughMemory, EngineError):
                raise
            raise type(error)(f"{error}{registry.memory_advice()}") from error
        self._current = settings, Server(target, deployment.engine, deployment.check)
        self.startup_s = time.monotonic() - began

    def _is_alive(self) -> bool:
        assert self._current
        try:
            self._current[1].check()
        except EngineError:
            return False
        return True
