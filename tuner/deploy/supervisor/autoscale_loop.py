"""Feeds the autoscaler a running instance's load, and has the fleet do what it decides."""

import asyncio
import time

from tune.engine.config.pools import Role
from tune.engine.errors import ConfigError, EngineError
from tune.tuner.deploy.registry.log import Log
from tune.tuner.deploy.supervisor.autoscaler import Autoscaler, Latencies, PoolState
from tune.tuner.deploy.supervisor.instance import OwnInstance

_PAUSE_S = 30.0  # of a pool, after a replica did not start


class Scaling:
    def __init__(self, instance: OwnInstance, log: Log) -> None:
        self._instance, self._fleet, self._log = instance, instance.fleet, log
        self._adding: dict[int, tuple[Role, asyncio.Task[None]]] = {}
        self._latencies = [front.activity.latencies if front.activity else None for front in instance.fronts]

    async def run(self) -> None:
        """Until it is cancelled, which also ends the replicas that have yet to get ready."""
        recipe = self._instance.spec.recipe
        autoscaler = Autoscaler(recipe, time.monotonic())
        try:
            while not await asyncio.sleep(autoscaler.tick_s, self._instance.is_draining):
                states = {pool.role: self._state_of(pool.role) for pool in recipe.pools}
                for role, change in autoscaler.decide(time.monotonic(), states, self._new_latencies()).items():
                    size = len(states[role].loads)
                    pool = f"the {role} pool" if len(states) > 1 else "the replicas"
                    self._log.write("info", "autoscaler", f"Scaling {pool} from {size} to {size + change}")
                    self._grow(role, change) if change > 0 else self._shrink(role, -change)
        finally:
            for task in (tasks := [task for _, task in self._adding.values()]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _state_of(self, role: Role) -> PoolState:
        kept = self._fleet.slots_of(role)
        serving = [each for each in self._fleet.coordinator.members if each.slot in kept and not each.is_draining]
        starting = sum(own == role for own, _ in self._adding.values())
        draining = sum(each.role == role and each.is_draining for each in self._fleet.everyone)
        num_blocks = min((each.info.num_blocks for each in serving), default=1)
        return PoolState([each.load for each in serving], num_blocks, starting, draining, len(kept) - len(serving))

    def _new_latencies(self) -> Latencies:
        before = self._latencies
        self._latencies = [front.activity.latencies if front.activity else None for front in self._instance.fronts]
        total = [0.0] * len(Latencies._fields)
        for old, new in zip(before, self._latencies, strict=True):
            if old and new and new[1] >= old[1] and new[3] >= old[3]:  # or else it was restarted
                total = [so_far + now - then for so_far, now, then in zip(total, new, old, strict=True)]
        return Latencies._make(total)

    def _grow(self, role: Role, count: int) -> None:
        taken = {*self._adding, *(each.slot for each in self._fleet.everyone)}
        pool = next(pool for pool in self._instance.spec.recipe.pools if pool.role == role)
        for slot in [slot for slot in pool.slots if slot not in taken][:count]:
            self._adding[slot] = role, asyncio.create_task(self._add(slot, role))

    async def _add(self, slot: int, role: Role) -> None:
        try:
            await self._fleet.add(slot, role, self._instance.spec, lambda _: None)
        except (ConfigError, EngineError) as error:
            self._log.write("error", "autoscaler", f"Replica {slot} did not start: {error}")
            await asyncio.sleep(_PAUSE_S)
        finally:
            del self._adding[slot]

    def _shrink(self, role: Role, count: int) -> None:
        own = self._fleet.slots_of(role)
        loads = {each.slot: each.load.running + each.load.waiting for each in self._fleet.coordinator.members}
        for slot in sorted(own, key=lambda slot: (loads.get(slot, -1), -slot))[:count]:
            self._fleet.drain(slot, self._instance.spec)
