"""Spreads a frontend's requests over a changing set of cores, and resends those of a core that is lost."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec
import zmq
from msgspec.structs import replace

from tune.engine.config.schema import EngineConfig
from tune.engine.frontend.routing.core_client import CoreClient
from tune.engine.frontend.routing.disaggregation import AvailableReplicas, DisaggregatedRequest
from tune.engine.frontend.routing.router import Router
from tune.engine.frontend.routing.socket_reader import SocketReader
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

# A request fails once it has been at so many lost cores, since it may be what kills them.
_MAX_LOSSES = 2
# A later loss counts only this much if the core never got the request. Most likely it went with the same machine.
_UNRECEIVED_LOSS = 0.25
_STARTUP_POLL_MS = 100


class OutputHandler(Protocol):
    """What a LoadBalancingClient reports to."""

    config: EngineConfig

    def handle_tokens(self, batch: list[NewTokens]) -> None: ...

    def handle_lost_request(self, request_id: str) -> None:
        """Must abort the request, which has been at too many lost cores."""

    def close(self) -> None:
        """Is called when no decode replica is left, and none is expected."""


@dataclass
class _RoutedRequest:
    """An unfinished request, and the core that has it."""

    state: DisaggregatedRequest
    core: CoreClient | None = None  # None while no replica can take it
    number: int = 0  # among the requests that were sent to that core, from 1
    losses: float = 0.0


class LoadBalancingClient:
    """A client for all the cores that the coordinator lists. The Router picks one for each request.

    The requests of a lost core go on at another, with their tokens so far. If there is none, they wait with
    `waits_for_replacement`, and otherwise the handler is closed.

    The constructor blocks until a decode replica is ready. Meanwhile it calls `check_startup`, which may raise to end
    the wait. From then on, the handler is called on the event loop that last called `send` or `attach`.
    """

    info: EngineInfo  # that of the decode replica with the shortest context

    def __init__(
        self,
        wire: Wire,
        coordinator_name: str,
        handler: OutputHandler,
        *,
        waits_for_replacement: bool,
        check_startup: Callable[[], None],
    ) -> None:
        self.router = Router()
        self.unfinished: dict[str, _RoutedRequest] = {}
        self.closed = False
        self.replica_list = ReplicaList([], {}, 0)
        self._wire = wire
        self._handler = handler
        self._waits_for_replacement = waits_for_replacement
        self._cores: dict[str, CoreClient] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        socket = wire.socket(zmq.SUB)
        socket.subscribe(b"")
        address = wire.local_address(coordinator_name)
        self._coordinator = SocketReader(wire.connect(socket, address), self._read_replica_list)
        self._wait_until_ready(check_startup)

    @property
    def alive(self) -> bool:
        return any(core.is_up and core.replica.role == "decode" for core in self._cores.values())

    @property
    def members(self) -> list[ReplicaInfo]:
        """The replicas that can be reached, with their latest load."""
        connected = (core.replica for core in self._cores.values() if core.is_up)
        return [replace(replica, load=self.router.load_of(replica.name)) for replica in connected]

    @property
    def totals(self) -> dict[str, int]:
        """The sums of the COUNTERS over all cores so far. They may fall back a little when a core is lost."""
        loads = list(map(self.router.load_of, self._cores))
        retired = self.replica_list.retired
        return {name: retired.get(name, 0) + sum(getattr(load, name) for load in loads) for name in COUNTERS}

    def attach(self) -> None:
        """Reads all sockets on the running event loop from now on."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop and not self.closed:
            self._loop = loop
            self._coordinator.attach(loop)
            for core in self._cores.values():
                core.attach(loop)

    def send(self, message: CoreRequest) -> None:
        if self.closed:
            return
        self.attach()
        match message:
            case NewRequest(request_id):
                routed = _RoutedRequest(DisaggregatedRequest(message))
                self.unfinished[request_id] = routed
                self._route(routed)
            case Abort(request_id):
                aborted = self.unfinished.pop(request_id, None)
                if aborted and aborted.core:
                    lease = aborted.state.request.lease if aborted.state.is_at_prefill else None
                    aborted.core.send(Abort(request_id, lease))
            case _:  # ResetPrefixCache
                self.router.forget_prefixes()
                for core in self._cores.values():
                    core.send(message)

    def close(self) -> None:
        self.closed = True
        self.unfinished.clear()
        self._coordinator.close()
        while self._cores:
            _, core = self._cores.popitem()
            core.close()

    def _wait_until_ready(self, check_startup: Callable[[], None]) -> None:
        while not self.alive or not all(core.is_up for core in self._cores.values()):
            check_startup()
            readers = [self._coordinator, *(core.events for core in self._cores.values())]
            zmq.zmq_poll([(reader.socket, zmq.POLLIN) for reader in readers], _STARTUP_POLL_MS)
            for reader in readers:
                reader.read_all()

    def _route(self, routed: _RoutedRequest) -> None:
        routed.core = None
        available = AvailableReplicas.among(core.replica for core in self._cores.values() if core.is_up)
        if not available.decoders:
            return
        name, request = routed.state.route(self._handler.config, self.router, available, secrets.token_hex)
        core = self._cores[name]
        core.num_sent += 1
        routed.core = core
        routed.number = core.num_sent
        core.send(request)

    def _route_waiting(self) -> None:
        waiting = [routed for routed in self.unfinished.values() if not routed.core]
        for routed in waiting:
            self._route(routed)

    def _on_outputs(self, core: CoreClient, outputs: CoreOutputs) -> None:
        self.router.report(core.replica.name, outputs.load, outputs.serial, outputs.taken)
        batch = []
        for new in outputs.tokens:
            routed = self.unfinished.get(new.request_id)
            if not routed:  # it was aborted meanwhile
                continue
            is_for_caller = routed.state.take(new)
            if not is_for_caller:  # its prefill has ended
                self._route(routed)
                continue
            batch.append(new)
            if new.finish_reason:
                del self.unfinished[new.request_id]
        self._handler.handle_tokens(batch)

    def _read_replica_list(self) -> None:
        before = self.replica_list
        self.replica_list = msgspec.msgpack.decode(self._coordinator.socket.recv(), type=ReplicaList)
        listed = {replica.name: replica for replica in self.replica_list.members}
        for name, replica in listed.items():
            if name in self._cores:
                self._cores[name].replica = replica
            else:
                self._connect(replica)
            self.router.report(name, replica.load, replica.serial)
        gone = [core for name, core in self._cores.items() if name not in listed]
        if gone:
            self._on_lost(gone)
        decoders = AvailableReplicas.among(listed.values()).decoders
        if decoders:
            self.info = min((listed[name].info for name in decoders), key=lambda info: info.max_model_len)
        elif AvailableReplicas.among(before.members).decoders and not self._waits_for_replacement:
            self._handler.close()

    def _connect(self, replica: ReplicaInfo) -> None:
        core = CoreClient(self._wire, replica, self._on_outputs, self._on_connection_change)
        self._cores[replica.name] = core
        self.router.add(replica.name, replica.info.cache_tokens, replica.info.groups.num_paged > 0)
        if self._loop:
            core.attach(self._loop)

    def _on_connection_change(self, core: CoreClient) -> None:
        if core.is_up:
            self._route_waiting()
            return
        self._on_lost([core])
        self._connect(core.replica)  # only the connection may have failed
        self.router.report(core.replica.name, core.replica.load, core.replica.serial)

    def _on_lost(self, cores: list[CoreClient]) -> None:
        """Drops the cores, and sends their requests elsewhere."""
        for core in cores:
            core.close()
            del self._cores[core.replica.name]
            self.router.remove(core.replica.name)
        orphans = []
        for routed in self.unfinished.values():
            if routed.core and routed.core in cores:
                routed.losses += _loss_weight(routed, routed.core)
                routed.core = None
                orphans.append(routed)
        for routed in orphans:
            if routed.losses >= _MAX_LOSSES:
                self._handler.handle_lost_request(routed.state.request.request_id)
        self._route_waiting()


def _loss_weight(routed: _RoutedRequest, core: CoreClient) -> float:
    """Returns how much the loss of `core` counts against a request that it had."""
    if core.replica.is_draining or routed.state.is_at_prefill:
        return 0
    if routed.losses and routed.number > core.num_received:
        return _UNRECEIVED_LOSS
    return 1
