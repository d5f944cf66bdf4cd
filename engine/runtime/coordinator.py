"""Tells the frontends which replicas there are, and how busy."""

import threading
from collections import Counter

import msgspec
import zmq
from msgspec.structs import replace

from tune.engine.protocol import COUNTERS, EngineLoad, ReplicaInfo, ReplicaList
from tune.engine.runtime.wire import SharedSocket, Wire

_LOAD_INTERVAL_S = 0.1


class Coordinator:
    """The list of ready replicas with their load, published on a socket called `name`. Any thread may call it.

    A change of members goes out at once. Changes of load are frequent, so they go out at most once an interval.
    """

    def __init__(self, wire: Wire, name: str) -> None:
        self.name = name
        self._members: dict[str, ReplicaInfo] = {}
        self._retired_counters = Counter[str]()  # of replicas that have left, so that totals never fall
        self._num_losses = 0  # replicas that left without being drained
        self._lock = threading.Lock()
        self._has_new_load = threading.Event()
        self._is_closed = threading.Event()
        socket = wire.socket(zmq.XPUB)
        socket.setsockopt(zmq.XPUB_VERBOSE, True)  # reports every subscription, so a new frontend gets the list at once
        socket.bind(wire.local_address(name))
        with self._lock:
            self._socket = SharedSocket(socket, lambda _: self._publish())
        threading.Thread(target=self._publish_loads, name="coordinator", daemon=True).start()

    @property
    def members(self) -> list[ReplicaInfo]:
        with self._lock:
            return list(self._members.values())

    def add(self, member: ReplicaInfo) -> None:
        with self._lock:
            self._members[member.name] = member
        self._publish()

    def report(self, name: str, load: EngineLoad, serial: int) -> None:
        self._update_member(name, load=load, serial=serial)
        self._has_new_load.set()

    def drain(self, name: str) -> None:
        """Marks a replica as draining. It then gets new requests only if no other can take them."""
        self._update_member(name, is_draining=True)
        self._publish()

    def remove(self, name: str) -> None:
        with self._lock:
            if member := self._members.pop(name, None):
                self._retired_counters.update({counter: getattr(member.load, counter) for counter in COUNTERS})
                if not member.is_draining:
                    self._num_losses += 1
        self._publish()

    def close(self) -> None:
        self._is_closed.set()
        self._has_new_load.set()  # wakes the thread
        self._socket.close()

    def _update_member(self, name: str, **fields: object) -> None:
        with self._lock:
            if name in self._members:
                self._members[name] = replace(self._members[name], **fields)

    def _publish(self) -> None:
        with self._lock:
            replicas = ReplicaList(list(self._members.values()), dict(self._retired_counters), self._num_losses)
            self._socket.send(msgspec.msgpack.encode(replicas))

    def _publish_loads(self) -> None:
        while not self._is_closed.is_set():
            self._has_new_load.wait()
            if self._is_closed.is_set():
                return
            self._has_new_load.clear()
            self._publish()
            self._is_closed.wait(_LOAD_INTERVAL_S)
