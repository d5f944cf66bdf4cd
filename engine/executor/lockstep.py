"""Keeps expert-parallel replicas in step. Every forward pass needs them all, padded to the same number of rows.

Before each pass, every core votes with its number of rows, and the coordinator answers all with the largest. The first
vote after a rest wakes the other cores and begins a wave, in which an idle core votes 0 and runs a dummy step. When all
vote 0, the wave ends.
"""

import queue
from collections.abc import Callable

import msgspec
import zmq
from msgspec import Struct

from tune.engine.runtime.messages import HEARTBEAT_S
from tune.engine.runtime.wire import SharedSocket, Wire


class Vote(Struct, array_like=True):
    """A core's number of rows for the next forward pass."""

    replica: int
    rows: int
    facts: bytes = b""  # what the other cores need to know of this one while they start


class VoteResult(Struct, array_like=True, tag=True):
    """The answer to a round of votes: the largest number of rows, and each replica's facts."""

    rows: int
    facts: list[bytes]


class Wake(Struct, array_like=True, tag=True):
    """Tells an idle core that a wave has begun, so that it must vote."""


class Waves:
    """The coordinator's logic, with no socket or clock."""

    def __init__(self, replicas: int) -> None:
        self._replicas = range(replicas)
        self._votes: dict[int, Vote] = {}
        self._is_resting = True

    def take(self, vote: Vote) -> list[tuple[int, VoteResult | Wake]]:
        """Counts a vote, and returns what to send to which replica."""
        self._votes[vote.replica] = vote
        if len(self._votes) == len(self._replicas):
            votes = [self._votes.pop(replica) for replica in self._replicas]
            result = VoteResult(max(each.rows for each in votes), [each.facts for each in votes])
            self._is_resting = not result.rows
            return [(replica, result) for replica in self._replicas]
        if not self._is_resting or not vote.rows:
            return []
        self._is_resting = False
        return [(replica, Wake()) for replica in self._replicas if replica not in self._votes]


class WaveCoordinator:
    """`Waves` behind a socket. It runs on a thread of the first replica's core."""

    def __init__(self, wire: Wire, name: str, replicas: int) -> None:
        self._waves = Waves(replicas)
        self._peer_of_replica: dict[int, bytes] = {}
        socket = wire.socket(zmq.ROUTER)
        self.address = wire.listen(socket, f"{name}-waves")
        self._socket = SharedSocket(socket, self._receive)

    def _receive(self, frames: list[bytes]) -> None:
        vote = msgspec.msgpack.decode(frames[1], type=Vote)
        self._peer_of_replica[vote.replica] = frames[0]
        for replica, message in self._waves.take(vote):
            self._socket.send(self._peer_of_replica[replica], msgspec.msgpack.encode(message))


class Lockstep:
    """A core's connection to the coordinator. `on_wake` is called on another thread, when a wave begins."""

    def __init__(
        self, wire: Wire, address: str, replica: int, *, while_waiting: Callable[[], None], on_wake: Callable[[], None]
    ) -> None:
        self.replica = replica
        self.is_in_a_wave = False
        self._while_waiting = while_waiting
        self._on_wake = on_wake
        self._results = queue.SimpleQueue[VoteResult]()
        self._decode = msgspec.msgpack.Decoder(VoteResult | Wake).decode
        self._socket = SharedSocket(wire.connect(wire.socket(zmq.DEALER), address), self._receive)

    def vote(self, rows: int, facts: bytes = b"") -> VoteResult:
        """Waits for all replicas, with no time limit: if one is lost, whoever started it ends the others."""
        self._socket.send(msgspec.msgpack.encode(Vote(self.replica, rows, facts)))
        while True:
            try:
                return self._results.get(timeout=HEARTBEAT_S / 2)
            except queue.Empty:
                self._while_waiting()

    def _receive(self, frames: list[bytes]) -> None:
        message = self._decode(frames[0])
        if isinstance(message, Wake):
            self.is_in_a_wave = True
            self._on_wake()
        else:
            self.is_in_a_wave = message.rows > 0
            self._results.put(message)
