"""Keeps replicas that share experts in step. Every forward pass needs them all, on the same number of rows.

Before each, every core votes for its rows, and the coordinator answers all with the most. A first vote wakes the
others and begins a wave, in which an idle core votes 0 and runs a dummy step. When all vote 0, the wave ends.
"""

import queue
from collections.abc import Callable

import msgspec
import zmq
from msgspec import Struct

from tune.engine.runtime.messages import BEAT_S
from tune.engine.runtime.wire import SharedSocket, Wire


class Vote(Struct, array_like=True):
    replica: int
    rows: int
    facts: bytes = b""  # for the others, at the start


class Verdict(Struct, array_like=True, tag=True):
    rows: int
    facts: list[bytes]


class Wake(Struct, array_like=True, tag=True):
    pass


class Waves:
    """The coordinator's logic. It has no socket or clock."""

    def __init__(self, replicas: int) -> None:
        self._replicas, self._votes, self._is_resting = range(replicas), dict[int, Vote](), True

    def take(self, vote: Vote) -> list[tuple[int, Verdict | Wake]]:
        """Returns what to send to whom."""
        self._votes[vote.replica] = vote
        if len(self._votes) == len(self._replicas):
            votes = [self._votes.pop(replica) for replica in self._replicas]
            verdict = Verdict(max(each.rows for each in votes), [each.facts for each in votes])
            self._is_resting = not verdict.rows
            return [(replica, verdict) for replica in self._replicas]
        if not self._is_resting or not vote.rows:
            return []
        self._is_resting = False
        return [(replica, Wake()) for replica in self._replicas if replica not in self._votes]


class WaveCoordinator:
    """It runs on a thread of the first replica's core."""

    def __init__(self, wire: Wire, name: str, replicas: int) -> None:
        self._waves, self._peers = Waves(replicas), dict[int, bytes]()
        self.address = wire.listen(socket := wire.socket(zmq.ROUTER), f"{name}-waves")
        self._socket = SharedSocket(socket, self._hear)

    def _hear(self, frames: list[bytes]) -> None:
        vote = msgspec.msgpack.decode(frames[1], type=Vote)
        self._peers[vote.replica] = frames[0]
        for replica, message in self._waves.take(vote):
            self._socket.send(self._peers[replica], msgspec.msgpack.encode(message))


class Lockstep:
    """A core's end. A vote waits without a limit: if a replica is lost, whoever started it ends the others."""

    def __init__(self, wire: Wire, address: str, replica: int, while_waiting: Callable[[], None]) -> None:
        self.replica, self.is_in_a_wave = replica, False
        self.on_wake: Callable[[], None] = lambda: None  # is called on another thread
        self._verdicts, self._while_waiting = queue.SimpleQueue[Verdict](), while_waiting
        self._decode = msgspec.msgpack.Decoder(Verdict | Wake).decode
        self._socket = SharedSocket(wire.connect(wire.socket(zmq.DEALER), address), self._hear)

    def vote(self, rows: int, facts: bytes = b"") -> Verdict:
        self._socket.send(msgspec.msgpack.encode(Vote(self.replica, rows, facts)))
        while True:
            try:
                return self._verdicts.get(timeout=BEAT_S / 2)
            except queue.Empty:
                self._while_waiting()

    def _hear(self, frames: list[bytes]) -> None:
        if isinstance(message := self._decode(frames[0]), Wake):
            self.is_in_a_wave = True
            self.on_wake()
        else:
            self.is_in_a_wave = message.rows > 0
            self._verdicts.put(message)
