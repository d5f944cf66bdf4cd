"""The replicas behind one set of API servers. It adds, drains and replaces them while those serve."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

from tune.engine.children import ENGINE, Listener
from tune.engine.config import EngineConfig, SchedulerConfig
from tune.engine.coordinator import Coordinator
from tune.engine.errors import ConfigError, EngineError
from tune.engine.knobs import parse_duration_s
from tune.engine.lifeline import Drain
from tune.engine.nodes import Launcher, Origin
from tune.engine.replica import Replica
from tune.tuner.deploy.changes import Spec, has_same_weights, keeps_replica
from tune.tuner.deploy.engine_control import EngineControl
from tune.tuner.deploy.keeper import Keeper, start_together
from tune.tuner.deploy.log import Log

Say = Callable[[str], None]


class KeptReplica:
    ceilings: SchedulerConfig  # what its processes were started with

    def __init__(self, slot: int, spec: Spec, launcher: Launcher, coordinator: Coordinator, log: Log) -> None:
        self.slot, self.spec, self.is_draining = slot, spec, False
        self.keeper = Keeper(
            ENGINE + f" {slot}" * (spec.recipe.parallel.data > 1), self._spawn, spec.recipe.lifecycle, log
        )
        self.keeper.on_ready = self._catch_up
        self.ceilings = self._limits = spec.recipe.scheduler
        self._launcher, self._coordinator, self._telling = launcher, coordinator, asyncio.Lock()

    def fits(self, spec: Spec) -> bool:
        is_on_gpu = bool(self.keeper.info and self.keeper.info.gpu)
        return keeps_replica(self.spec, spec, self.ceilings, self.slot, is_on_gpu)

    async def adjust(self, spec: Spec) -> None:
        """Takes a recipe that it fits."""
        self.spec = self.spec.adjusted(spec)
        self.keeper.set_policy(spec.recipe.lifecycle)
        await self._tell_limits()

    def _catch_up(self) -> None:
        """With a change that came while it started."""
        self._catching_up = asyncio.create_task(self._tell_limits())

    async def _tell_limits(self) -> None:
        async with self._telling:
            keeper, limits = self.keeper, self.spec.recipe.scheduler
            if keeper.is_ready and keeper.info and limits != self._limits:
                control = EngineControl(keeper.info, self._launcher.wire, [keeper.address], keeper.check)
                with contextlib.suppress(EngineError):  # it is lost, and its replacement starts with them
                    await asyncio.to_thread(control.set_limits, limits)
                    self._limits = limits

    def _spawn(self, listener: Listener) -> Replica:
        """A replacement gets exactly the first one's cache, so that every request that was admitted still fits."""
        spec, info = self.spec, self.keeper.info
        if not has_same_weights(spec.wanted):
            raise ConfigError(f"the files in {spec.wanted.model_folder} have changed; `tune up` loads them")
        self.ceilings = self._limits = spec.recipe.scheduler
        memory = info.cache_bytes if info else spec.wanted.cache_bytes
        origin = Origin(
            EngineConfig.of(spec.recipe.engine, {"cache_memory": memory}), spec.wanted.model_folder, spec.surroundings
        )
        return Replica(origin, self.slot, self._launcher, self._coordinator, listener)


class Fleet:
    """A replica that keeps dying is tried for as long as another works. When none does, `failure` is set."""

    def __init__(self, name: str, launcher: Launcher, log: Log) -> None:
        self.slots: dict[int, KeptReplica] = {}  # those that are to serve
        self.everyone: list[KeptReplica] = []  # also those that start or drain
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.coordinator = Coordinator(launcher.wire, name)
        self._launcher, self._log, self._earlier_restarts = launcher, log, 0
        self._keeping: dict[KeptReplica, asyncio.Task[None]] = {}

    @property
    def restarts(self) -> int:
        return self._earlier_restarts + sum(each.keeper.restarts for each in self.everyone)

    @property
    def num_ready(self) -> int:
        return sum(each.keeper.is_ready for each in self.slots.values())

    def weakest_first(self, spec: Spec) -> list[int]:
        """Returns the recipe's slots in the order in which they can best be spared: empty, broken, serving."""
        slots = range(spec.recipe.parallel.data)
        return sorted(
            slots, key=lambda slot: (slot in self.slots, slot in self.slots and self.slots[slot].keeper.is_ready)
        )

    async def add(self, slot: int, spec: Spec, progress: Say, insists: bool = False) -> None:
        """A first start that fails leaves nothing and raises, unless it `insists` and goes on trying."""
        await self.drained(slot)  # which has the same devices
        self.everyone.append(replica := KeptReplica(slot, spec, self._launcher, self.coordinator, self._log))
        try:
            with contextlib.suppress(*(ConfigError, EngineError) * insists):
                await replica.keeper.start(progress)
        except BaseException:
            await replica.keeper.close()
            self.everyone.remove(replica)
            raise
        self.slots[slot], self._keeping[replica] = replica, asyncio.create_task(self._keep(replica))

    async def fill(self, spec: Spec, progress: Say, insists: bool = False) -> None:
        missing = [slot for slot in range(spec.recipe.parallel.data) if slot not in self.slots]
        await start_together(self.add(slot, spec, progress, insists) for slot in missing)

    def drain(self, slot: int, spec: Spec) -> None:
        """What is unfinished after the recipe's drain_timeout goes on at another replica."""
        replica = self.slots.pop(slot)
        replica.is_draining = True
        replica.keeper.retire()
        replica.keeper.tell(Drain(parse_duration_s(spec.recipe.lifecycle.drain_timeout)))
        if not replica.keeper.is_ready:
            replica.keeper.kill()

    async def drained(self, slot: int | None = None, timeout_s: float | None = None) -> None:
        if tasks := [task for each, task in self._keeping.items() if each.is_draining and slot in (None, each.slot)]:
            await asyncio.wait(tasks, timeout=timeout_s)

    async def reconcile(self, spec: Spec, say: Say, insists: bool = False) -> None:
        """Adds what is missing, replaces one at a time what differs, and starts to drain what is spare."""
        data = spec.recipe.parallel.data
        if missing := sum(slot not in self.slots for slot in range(data)):
            say(f"Adding {missing} replica{'s' * (missing > 1)}")
            await self.fill(spec, said_once(say), insists)
        for slot in self.weakest_first(spec):
            if not self.slots[slot].fits(spec):
                say(f"Replacing replica {slot}")
                self.drain(slot, spec)
                await self.add(slot, spec, say, insists)
        for slot in [slot for slot in self.slots if slot >= data]:
            say(f"Draining replica {slot}")
            self.drain(slot, spec)

    async def close(self) -> None:
        await asyncio.gather(*(replica.keeper.close() for replica in self.everyone))
        await asyncio.gather(*self._keeping.values())
        self.coordinator.close()
        self._launcher.wire.remove(self.coordinator.name)

    async def _keep(self, replica: KeptReplica) -> None:
        try:
            await replica.keeper.keep(lambda: all(each.keeper.is_in_a_crash_loop for each in self.everyone))
        except EngineError as error:
            if not self.failure.done():
                self.failure.set_exception(error)
        finally:
            self._earlier_restarts += replica.keeper.restarts
            self.everyone.remove(replica)
            del self._keeping[replica]


def said_once(say: Say) -> Say:
    """For replicas that start side by side."""
    return functools.cache(say)
