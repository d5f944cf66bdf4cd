"""The replicas behind one set of API servers. It adds, drains and replaces them while those serve."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.pools import Role
from tune.engine.config.schema import EngineConfig, SchedulerConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.children import ENGINE, Listener
from tune.engine.runtime.coordinator import Coordinator
from tune.engine.runtime.messages import Drain
from tune.engine.runtime.nodes import Launcher, Origin
from tune.engine.runtime.replica import Replica
from tune.tuner.deploy.plan.changes import Spec, keeps_replica
from tune.tuner.deploy.registry.log import Log
from tune.tuner.deploy.supervisor.embedded_store import KeptStore
from tune.tuner.deploy.supervisor.engine_control import EngineControl
from tune.tuner.deploy.supervisor.restarting import RestartingProcess, start_together

Say = Callable[[str], None]


@dataclass(frozen=True)
class Grounds:
    """What all fleets of a deployment share."""

    launcher: Launcher
    store: KeptStore
    log: Log


class KeptReplica:
    """Replicas in lockstep are kept as one, in the first of their slots."""

    ceilings: SchedulerConfig  # what its processes were started with

    def __init__(self, slot: int, role: Role, spec: Spec, grounds: Grounds, coordinator: Coordinator) -> None:
        self.slot, self.role, self.spec, self.is_draining = slot, role, spec, False
        self.size = spec.recipe.parallel.in_lockstep
        name = f"{role} " * (len(spec.recipe.pools) > 1) + ENGINE + f" {slot}" * (len(spec.recipe.slots) > self.size)
        self.keeper = RestartingProcess(name, self._spawn, spec.recipe.lifecycle, grounds.log)
        self._store_url = grounds.store.take(self, spec) if spec.recipe.needs_own_store else None
        self.keeper.on_ready = self._catch_up
        self.ceilings = self._limits = spec.recipe.scheduler
        self._launcher, self._coordinator, self._telling = grounds.launcher, coordinator, asyncio.Lock()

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
                control = EngineControl(keeper.info, self._launcher.wire, keeper.addresses, keeper.check)
                with contextlib.suppress(EngineError):  # it is lost, and its replacement starts with them
                    await asyncio.to_thread(control.set_limits, limits)
                    self._limits = limits

    def _spawn(self, listener: Listener) -> Replica:
        """A replacement gets exactly the first one's cache, so that every request that was admitted still fits."""
        spec, info = self.spec, self.keeper.info
        spec.require_same_files("model.name", "speculative.model")
        self.ceilings = self._limits = spec.recipe.scheduler
        memory = info.cache_bytes if info else spec.wanted.cache_bytes
        sizes = {"cache_memory": memory, "max_loras": spec.adapter_slots or None}
        config = EngineConfig.of(spec.recipe.engine, sizes).with_store_at(self._store_url)
        origin = Origin(config, spec.wanted.model_folder, spec.surroundings)
        return Replica(origin, self.slot, self.role, self._launcher, self._coordinator, listener)


class Fleet:
    """A replica that keeps dying is tried for as long as another works. When none does, `failure` is set."""

    def __init__(self, name: str, grounds: Grounds, inherited_sizes: Mapping[Role, int]) -> None:
        self.slots: dict[int, KeptReplica] = {}  # those that are to serve
        self.everyone: list[KeptReplica] = []  # also those that start or drain
        self._inherited = inherited_sizes  # in an update, those that the pools had before
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.coordinator = Coordinator(grounds.launcher.wire, name)
        self._grounds, self._earlier_restarts = grounds, 0
        self._keeping: dict[KeptReplica, asyncio.Task[None]] = {}

    @property
    def restarts(self) -> int:
        return self._earlier_restarts + sum(each.keeper.restarts for each in self.everyone)

    def forget_inherited_sizes(self) -> None:
        self._inherited = {}

    def slots_of(self, role: Role) -> list[int]:
        return [slot for slot, each in self.slots.items() if each.role == role]

    def num_ready(self, role: Role) -> int:
        return sum(self.slots[slot].keeper.is_ready * self.slots[slot].size for slot in self.slots_of(role))

    def half_to_hand_over(self, spec: Spec) -> list[int]:
        """Returns the slots for the first decode replicas behind new API servers. One of its own is left to serve."""
        decoders, pool = sorted(self.slots_of("decode"), key=self._weakness), spec.recipe.pools[0]
        last = next((slot for slot in decoders if slot not in pool.slots), decoders[-1] if decoders else None)
        slots = sorted((slot for slot in pool.slots if slot != last), key=self._weakness)
        return slots[: -(-max(min(len(decoders), pool.max), pool.min) // 2)]

    async def add(self, slot: int, role: Role, spec: Spec, progress: Say, insists: bool = False) -> None:
        """A first start that fails leaves nothing and raises, unless it `insists` and goes on trying."""
        await self.drained(slot)  # which has the same devices
        self.everyone.append(replica := KeptReplica(slot, role, spec, self._grounds, self.coordinator))
        try:
            with contextlib.suppress(*(ConfigError, EngineError) * insists):
                await replica.keeper.start(progress)
        except BaseException:
            await replica.keeper.close()
            self._forget(replica)
            raise
        self.slots[slot], self._keeping[replica] = replica, asyncio.create_task(self._keep(replica))

    async def fill(self, spec: Spec, progress: Say, insists: bool = False) -> None:
        missing = {slot: role for slot, role in self._wanted(spec).items() if slot not in self.slots}
        await start_together(self.add(slot, role, spec, progress, insists) for slot, role in missing.items())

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
        wanted = self._wanted(spec)
        if missing := len(wanted.keys() - self.slots.keys()):
            say(f"Adding {missing} replica{'s' * (missing > 1)}")
            await self.fill(spec, said_once(say), insists)
        for slot in sorted(wanted, key=self._weakness):
            if self.slots[slot].role == (role := wanted[slot]) and self.slots[slot].fits(spec):
                continue
            say(f"Replacing replica {slot}")
            spare = [each for each in spec.recipe.pools[0].slots if each not in wanted]
            if role == "decode" and self.slots_of(role) == [slot] and spare:  # or none would serve meanwhile
                wanted[other := min(spare, key=self._weakness)] = wanted.pop(slot)
                slot = other
            if slot in self.slots:
                self.drain(slot, spec)
            await self.add(slot, role, spec, say, insists)
        for slot in sorted(self.slots.keys() - wanted.keys()):
            say(f"Draining replica {slot}")
            self.drain(slot, spec)

    async def close(self) -> None:
        await asyncio.gather(*(replica.keeper.close() for replica in self.everyone))
        await asyncio.gather(*self._keeping.values())
        self.coordinator.close()
        self._grounds.launcher.wire.remove(self.coordinator.name)

    async def _keep(self, replica: KeptReplica) -> None:
        try:
            await replica.keeper.keep(lambda: all(each.keeper.is_in_a_crash_loop for each in self.everyone))
        except EngineError as error:
            if not self.failure.done():
                self.failure.set_exception(error)
        finally:
            self._earlier_restarts += replica.keeper.restarts
            self._forget(replica)
            del self._keeping[replica]

    def _forget(self, replica: KeptReplica) -> None:
        self.everyone.remove(replica)
        self._grounds.store.give_back(replica)

    def _weakness(self, slot: int) -> tuple[bool, bool]:
        """Orders slots by how well they can be spared: empty, broken, serving."""
        return slot in self.slots, slot in self.slots and self.slots[slot].keeper.is_ready

    def _wanted(self, spec: Spec) -> dict[int, Role]:
        """Each pool keeps as many as it may have where they are, and gets its least in the slots that are left."""
        pools, wanted = spec.recipe.pools, dict[int, Role]()
        for pool in pools:
            own = [slot for slot in pool.slots if slot in self.slots_of(pool.role)]
            wanted |= dict.fromkeys(own[: pool.max], pool.role)
        for pool in pools:
            left = sorted((slot for slot in pool.slots if slot not in wanted), key=self._weakness)
            size = min(max(self._inherited.get(pool.role, 0), pool.min), pool.max)
            wanted |= dict.fromkeys(left[: max(size - list(wanted.values()).count(pool.role), 0)], pool.role)
        return {slot: role for slot, role in wanted.items() if not slot % spec.recipe.parallel.in_lockstep}


def said_once(say: Say) -> Say:
    """For replicas that start side by side."""
    return functools.cache(say)
