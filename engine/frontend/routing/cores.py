"""A frontend's requests, spread over a changing set of cores."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec
import zmq
from msgspec.structs import replace

from tune.engine.config.schema import EngineConfig
from tune.engine.frontend.routing.core_client import CoreClient, Reading
from tune.engine.frontend.routing.disaggregation import DisaggregatedRequest, InFlightRequest
from tune.engine.frontend.routing.router import Router
from tune.engine.protocol import (
    COUNTERS,
    Abort,
    CoreOutputs,
    CoreRequest,
    EngineInfo,
    NewRequest,
    NewTokens,
    ReplicaInfo,
    ReplicaList,
)
from tune.engine.runtime.wire import Wire

_MAX_LOSSES = 2  # the request itself may be what kills the engine
_UNSEEN_LOSS = 0.25  # of a core that never got the request after a loss, and most likely went with the same machine
_POLL_MS = 100


class Owner(Protocol):
    config: EngineConfig

    def deliver(self, batch: list[NewTokens]) -> None: ...
    def give_up(self, request_id: str) -> None: ...
    def close(self) -> None: ...


@dataclass
class _Open:
    journey: DisaggregatedRequest
    core: CoreClient | None = None
    number: int = 0  # among the requests that were sent there
    losses: float = 0.0


class Cores:
    """Blocks until one is ready. From then on it delivers on the event loop that last sent or attached.

    The requests of a core that is lost go on at another. If there is none, they wait if it `resumes`.
    """

    info: EngineInfo  # that of the decode replica with the shortest context

    def __init__(self, wire: Wire, roster_name: str, owner: Owner, resumes: bool, check: Callable[[], None]) -> None:
        self.router, self.unfinished, self.closed = Router(), dict[str, _Open](), False
        self.roster = ReplicaList([], {}, 0)
        self._wire, self._owner, self._resumes = wire, owner, resumes
        self._cores: dict[str, CoreClient] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        (socket := wire.socket(zmq.SUB)).subscribe(b"")
        self._rosters = Reading(wire.connect(socket, wire.local_address(roster_name)), self._take_roster)
        while not self.alive or not all(core.is_up for core in self._cores.values()):
            check()
            readings = [self._rosters, *(core.events for core in self._cores.values())]
            zmq.zmq_poll([(reading.socket, zmq.POLLIN) for reading in readings], _POLL_MS)
            for reading in readings:
                reading.read()

    @property
    def alive(self) -> bool:
        return any(core.is_up and core.member.role == "decode" for core in self._cores.values())

    @property
    def members(self) -> list[ReplicaInfo]:
        """Those that can be reached, with their latest load."""
        up = (core.member for core in self._cores.values() if core.is_up)
        return [replace(member, load=self.router.load_of(member.name)) for member in up]

    @property
    def totals(self) -> dict[str, int]:
        """Of the load's counters, over all cores so far. They may fall back a little when one is lost."""
        loads = list(map(self.router.load_of, self._cores))
        return {
            name: self.roster.retired.get(name, 0) + sum(getattr(each, name) for each in loads) for name in COUNTERS
        }

    def attach(self) -> None:
        if (loop := asyncio.get_running_loop()) is not self._loop and not self.closed:
            self._loop = loop
            self._rosters.attach(loop)
            for core in self._cores.values():
                core.attach(loop)

    def send(self, order: CoreRequest) -> None:
        if self.closed:
            return
        self.attach()
        match order:
            case NewRequest(request_id):
                entry = self.unfinished[request_id] = _Open(DisaggregatedRequest(order))
                self._route(entry)
            case Abort(request_id):
                if (aborted := self.unfinished.pop(request_id, None)) and aborted.core:
                    journey = aborted.journey
                    aborted.core.send(Abort(request_id, journey.request.lease if journey.is_at_prefill else None))
            case _:
                self.router.forget_prefixes()
                for core in self._cores.values():
                    core.send(order)

    def close(self) -> None:
        self.closed = True
        self.unfinished.clear()
        self._rosters.close()
        while self._cores:
            self._cores.popitem()[1].close()

    def _route(self, entry: _Open) -> None:
        entry.core = None
        if (replicas := InFlightRequest.among(core.member for core in self._cores.values() if core.is_up)).decoders:
            name, request = entry.journey.next_leg(self._owner.config, self.router, replicas, secrets.token_hex)
            core = entry.core = self._cores[name]
            entry.number = core.sent = core.sent + 1
            core.send(request)

    def _route_waiting(self) -> None:
        for entry in [entry for entry in self.unfinished.values() if not entry.core]:
            self._route(entry)

    def _take_outputs(self, core: CoreClient, outputs: CoreOutputs) -> None:
        self.router.report(core.member.name, outputs.load, outputs.serial, outputs.taken)
        batch = []
        for new in outputs.tokens:
            if not (entry := self.unfinished.get(new.request_id)):  # it was aborted meanwhile
                continue
            if not entry.journey.take(new):
                self._route(entry)
                continue
            batch.append(new)
            if new.finish_reason:
                del self.unfinished[new.request_id]
        self._owner.deliver(batch)

    def _take_roster(self) -> None:
        before, self.roster = self.roster, msgspec.msgpack.decode(self._rosters.socket.recv(), type=ReplicaList)
        members = {member.name: member for member in self.roster.members}
        for name, member in members.items():
            (self._cores.get(name) or self._connect(member)).member = member
            self.router.report(name, member.load, member.serial)
        if gone := [core for name, core in self._cores.items() if name not in members]:
            self._lose(gone)
        if staying := InFlightRequest.among(members.values()).decoders:
            self.info = min((members[name].info for name in staying), key=lambda info: info.max_model_len)
        elif InFlightRequest.among(before.members).decoders and not self._resumes:
            self._owner.close()

    def _connect(self, member: ReplicaInfo) -> CoreClient:
        core = self._cores[member.name] = CoreClient(self._wire, member, self._take_outputs, self._notice_change)
        self.router.add(member.name, member.info.cache_tokens)
        if self._loop:
            core.attach(self._loop)
        return core

    def _notice_change(self, core: CoreClient) -> None:
        if core.is_up:
            return self._route_waiting()
        self._lose([core])
        self._connect(core.member)  # only the connection may have failed
        return self.router.report(core.member.name, core.member.load, core.member.serial)

    def _lose(self, cores: list[CoreClient]) -> None:
        for core in cores:
            core.close()
            del self._cores[core.member.name]
            self.router.remove(core.member.name)
        lost = [(entry, entry.core) for entry in self.unfinished.values() if entry.core and entry.core in cores]
        for entry, core in lost:
            is_unseen = entry.losses and entry.number > core.taken
            is_harmless = core.member.is_draining or entry.journey.is_at_prefill
            entry.losses += 0 if is_harmless else _UNSEEN_LOSS if is_unseen else 1
            entry.core = None
        for entry, _ in lost:
            if entry.losses >= _MAX_LOSSES:
                self._owner.give_up(entry.journey.request.request_id)
        self._route_waiting()
