"""Gathers the replicas and their load, and publishes them to the frontends."""

import threading
from collections import Counter

import msgspec
import zmq
from msgspec.structs import replace

from tune.engine.protocol import COUNTERS, EngineLoad, ReplicaInfo, ReplicaList
from tune.engine.runtime.wire import SharedSocket, Wire

_LOAD_EVERY_S = 0.1


class Coordinator:
    """Any thread may call it. A change of members goes out at once, and a change of load within a moment."""

    def __init__(self, wire: Wire, name: str) -> None:
        self.name = name
        self._members: dict[str, ReplicaInfo] = {}
        self._retired, self._losses = Counter[str](), 0
        self._lock, self._is_stale, self._is_closed = threading.Lock(), threading.Event(), threading.Event()
        socket = wire.socket(zmq.XPUB)
        socket.setsockopt(zmq.XPUB_VERBOSE, True)  # each new frontend is heard of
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
        self._change(name, load=load, serial=serial)
        self._is_stale.set()

    def drain(self, name: str) -> None:
        """It gets new requests only if no other can take them."""
        self._change(name, is_draining=True)
        self._publish()

    def remove(self, name: str) -> None:
        with self._lock:
            if member := self._members.pop(name, None):
                self._retired.update({counter: getattr(member.load, counter) for counter in COUNTERS})
                self._losses += not member.is_draining
        self._publish()

    def close(self) -> None:
        self._is_closed.set()
        self._is_stale.set()
        self._socket.close()

    def _change(self, name: str, **fields: object) -> None:
        with self._lock:
            if name in self._members:
                self._members[name] = replace(self._members[name], **fields)

    def _publish(self) -> None:
        with self._lock:
            roster = ReplicaList(list(self._members.values()), dict(self._retired), self._losses)
            self._socket.send(msgspec.msgpack.encode(roster))

    def _publish_loads(self) -> None:
        while self._is_stale.wait() and not self._is_closed.is_set():
            self._is_stale.clear()
            self._publish()
            if self._is_closed.wait(_LOAD_EVERY_S):
                return
