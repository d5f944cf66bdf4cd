"""The real router, cores and autoscaler on one virtual clock, with models of a step, a store and a start."""

import functools
import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tune.engine.config.pools import Role
from tune.engine.config.schema import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.frontend.routing.disaggregation import DisaggregatedRequest, InFlightRequest
from tune.engine.frontend.routing.router import Router
from tune.engine.protocol import (
    ChunkResult,
    EngineInfo,
    EngineLoad,
    LogitsEdits,
    NewRequest,
    NewTokens,
    Step,
    StepResult,
    StepWork,
    Transfer,
    TransferResult,
)
from tune.tuner.deploy.supervisor.autoscaler import Autoscaler, Latencies, PoolState

DRAWS = (ChunkResult([]), ChunkResult([0]))  # by the number of logits

Timer = Callable[[StepWork], float]


@dataclass(frozen=True)
class Machine:
    info: EngineInfo  # of a replica
    timer: Callable[[int], Timer]  # gives each replica the times of its steps
    # Assumed, after a store on the same machine:
    store_call_s: float = 0.002
    store_bytes_per_s: float = 3e8
    start_s: float = 30.0  # of a replica


class Replica:
    """A core's executor and connector. As in a deployment, it takes requests and reports its load between steps."""

    depth = stages = 1

    def __init__(self, fleet: "SimulatedFleet", number: int, role: Role) -> None:
        self.name, self.role, self.info = str(number), role, fleet.machine.info
        self.core = Core(fleet.config, self, connector=self if fleet.config.connector else None)
        self.inbox, self.load = list[NewRequest](), EngineLoad()
        self.is_draining = self.is_stepping = False
        self.taken = self.tokens = self.num_open = 0
        self.now = self.open_s = 0.0  # the second is summed over its requests
        self._fleet, self._time_of = fleet, fleet.machine.timer(number)
        self._ended, self._free_at = list[TransferResult](), dict.fromkeys(("load", "save", "release"), 0.0)

    def forward(self, step: Step, overlap: bool) -> None:
        self.now += self._time_of(work := StepWork.of(step, self.info.groups))
        self.tokens += work.tokens

    def sample(self, step: Step, steers: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        return lambda: [DRAWS[chunk.num_logits] for chunk in step.chunks]

    def start(self, transfers: list[Transfer]) -> None:
        machine, store = self._fleet.machine, self._fleet.store
        for transfer in transfers:
            is_there = [each in store for each in transfer.hashes]
            blocks = [*is_there, False].index(False) if transfer.kind == "load" else is_there.count(False)
            moving_s = blocks * self.info.cache_bytes / self.info.num_blocks / machine.store_bytes_per_s
            at = self._free_at[transfer.kind] = max(self._free_at[transfer.kind], self.now) + moving_s
            self._fleet.at(at + machine.store_call_s, functools.partial(self._end, transfer, blocks))

    def finished(self, wait: bool) -> list[TransferResult]:
        ended, self._ended = self._ended, []
        return ended

    def _end(self, transfer: Transfer, blocks: int) -> None:
        self._fleet.keep(transfer.hashes[:blocks] if transfer.kind == "load" else transfer.hashes)
        self._ended.append(TransferResult(transfer.number, blocks))
        self._fleet.rouse(self)


@dataclass
class _Traveller:
    journey: DisaggregatedRequest
    latest_at: float  # of its arrival or its last token
    sent_at: float = 0.0


class SimulatedFleet:
    """`on_tokens` hears what a client would. The store has a size and an LRU, and no leases."""

    def __init__(
        self, config: EngineConfig, machine: Machine, on_tokens: Callable[[float, NewTokens], None], seed: int = 0
    ) -> None:
        self.config, self.machine, self.router, self.now = config, machine, Router(seed), 0.0
        self.replicas, self.store = dict[str, Replica](), OrderedDict[bytes, None]()
        self.unfinished = dict[str, _Traveller]()
        self.changes = list[tuple[float, Role, int]]()  # when a pool was told to get which size
        self.router.follows_prefixes = config.cache.prefix_caching
        self._on_tokens, self._events, self._serials = (
            on_tokens,
            list[tuple[float, int, Callable[[], None]]](),
            itertools.count(),
        )
        self._numbers, self._latencies = itertools.count(), [0.0] * len(Latencies._fields)
        self._starting = {pool.role: 0 for pool in config.pools}
        self._store_blocks = config.kv_store.max_bytes * machine.info.num_blocks // max(machine.info.cache_bytes, 1)
        for role in config.first_roles.values():
            self._add(role)

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._serials), action))

    def run_until(self, moment: float = math.inf) -> None:
        while self._events and self._events[0][0] <= moment:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = moment if moment < math.inf else self.now

    def send(self, request: NewRequest) -> None:
        self.unfinished[request.request_id] = traveller = _Traveller(DisaggregatedRequest(request), self.now)
        self._route(traveller)

    def autoscale(self, autoscaler: Autoscaler, until: float) -> None:
        states = {role: self._state_of(role) for role in self._starting}
        latencies, self._latencies = Latencies._make(self._latencies), [0.0] * len(self._latencies)
        for role, change in autoscaler.decide(self.now, states, latencies).items():
            self.changes.append((self.now, role, len(states[role].loads) + change))
            for _ in range(change):
                self._starting[role] += 1
                self.at(self.now + self.machine.start_s, functools.partial(self._add, role, was_starting=True))
            for replica in sorted(self._serving(role), key=lambda each: each.num_open)[: max(-change, 0)]:
                replica.is_draining = True
                self._open = InFlightRequest.among(self.replicas.values())
                self.rouse(replica)
        if self.now < until:
            self.at(self.now + autoscaler.tick_s, functools.partial(self.autoscale, autoscaler, until))

    def keep(self, hashes: Iterable[bytes]) -> None:
        for each in hashes:
            self.store[each] = None
            self.store.move_to_end(each)
        for _ in range(len(self.store) - self._store_blocks):
            self.store.popitem(last=False)

    def rouse(self, replica: Replica) -> None:
        if not replica.is_stepping:
            self._turn(replica)

    def _add(self, role: Role, was_starting: bool = False) -> None:
        replica, info = Replica(self, next(self._numbers), role), self.machine.info
        self.replicas[replica.name] = replica
        self.router.add(replica.name, info.cache_tokens)
        self._starting[role] -= was_starting
        self._open = InFlightRequest.among(self.replicas.values())

    def _serving(self, role: Role) -> list[Replica]:
        return [each for each in self.replicas.values() if each.role == role and not each.is_draining]

    def _state_of(self, role: Role) -> PoolState:
        draining = sum(each.role == role and each.is_draining for each in self.replicas.values())
        loads = [each.load for each in self._serving(role)]
        return PoolState(loads, self.machine.info.num_blocks, self._starting[role], draining)

    def _route(self, traveller: _Traveller) -> None:
        name, request = traveller.journey.next_leg(self.config, self.router, self._open, lambda: "lease")
        replica, traveller.sent_at = self.replicas[name], self.now
        replica.inbox.append(request)
        replica.num_open += 1
        self.rouse(replica)

    def _turn(self, replica: Replica) -> None:
        replica.now, replica.taken = self.now, replica.taken + len(replica.inbox)
        while replica.inbox:
            replica.core.handle(replica.inbox.pop(0))
        replica.load = replica.core.load
        self.router.report(replica.name, replica.load, next(self._serials), replica.taken)
        if replica.is_draining and not replica.core.has_work:
            del self.replicas[replica.name]
            return self.router.remove(replica.name)
        outputs = replica.core.step()
        replica.is_stepping = bool(outputs or replica.core.committed) or replica.core.load != replica.load
        return (
            self.at(replica.now, functools.partial(self._end_step, replica, outputs)) if replica.is_stepping else None
        )

    def _end_step(self, replica: Replica, outputs: list[NewTokens]) -> None:
        for new in outputs:
            traveller = self.unfinished[new.request_id]
            if new.finish_reason:
                replica.num_open, replica.open_s = replica.num_open - 1, replica.open_s + self.now - traveller.sent_at
            first = 2 * bool(traveller.journey.request.output_token_ids)  # of the two sums that this token goes into
            if not traveller.journey.take(new):
                self._route(traveller)
                continue
            self._latencies[first] += self.now - traveller.latest_at
            self._latencies[first + 1] += 1
            traveller.latest_at = self.now
            self._on_tokens(self.now, new)
            if new.finish_reason:
                del self.unfinished[new.request_id]
        self._turn(replica)
