"""The head's side of a cluster: admits nodes, starts processes on them, and notices when one is lost."""

import itertools
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from tune.engine.errors import EngineError, Failure
from tune.engine.runtime.children import FREEZE_TIMEOUT_S, Ended, Listener, Printed, ProcessId, Running
from tune.engine.runtime.messages import BEAT_S, Drain, Instruction, Launch
from tune.engine.runtime.nodes import Origin
from tune.engine.runtime.wire import SharedSocket, Wire
from tune.tuner.deploy.cluster import messages as m
from tune.tuner.recipe import fingerprints

_GOODBYE_MS = 500


class _RemoteChild:
    freeze_timeout_s = 0.0  # the pulses carry it

    def __init__(self, role: str, number: int, node: "RemoteNode", listener: Listener) -> None:
        self.role, self.listener, self.processes = role, listener, list[ProcessId]()
        self._number, self._node = number, node

    def tell(self, message: Instruction) -> None:
        self._node.send(m.Tell(self._number, message))

    def kill(self) -> None:
        self._node.send(m.Kill(self._number))


class RemoteNode:
    def __init__(self, join: m.Join, peer: bytes, socket: SharedSocket) -> None:
        self.join, self.peer, self.silent_s, self.is_leaving = join, peer, 0.0, False
        self._socket, self._numbers, self._lock = socket, itertools.count(), threading.Lock()
        self._children: dict[int, _RemoteChild] = {}
        self._loss: EngineError | None = None

    def start(self, role: str, launch: Launch, origin: Origin, listener: Listener) -> Running:
        model = fingerprints.of_folder(Path(origin.model_folder)) if origin.model_folder else ""
        with self._lock:
            if self._loss:
                raise EngineError(str(self._loss))
            number = next(self._numbers)
            child = self._children[number] = _RemoteChild(role, number, self, listener)
        self.send(m.Start(number, role, launch, model))
        return child

    def send(self, message: m.ToNode) -> bool:
        return self._socket.send(self.peer, msgspec.msgpack.encode(message))

    def hear(self, message: m.ToHead) -> None:
        self.silent_s = 0.0
        with self._lock:
            match message:
                case m.Leaving(grace_s):
                    self.is_leaving = True
                    for each in self._children.values():
                        each.listener(Drain(grace_s))
                case m.Heard(number, event) if child := self._children.get(number):
                    if isinstance(event, m.Spawned):
                        child.processes = [ProcessId(child.role, event.pid, self.join.host)]
                    elif isinstance(event, Failure):
                        error = Failure(event.kind, f"on {self.join.node}, {event.text}").error()
                        self._children.pop(number).listener(Ended(error))
                    else:
                        child.listener(Printed(event.text) if isinstance(event, m.Line) else event)

    def lose(self, why: str) -> None:
        with self._lock:
            self._loss = EngineError(f"{self.join.node} at {self.join.host} {why}")
            while self._children:
                self._children.popitem()[1].listener(Ended(self._loss))


class Hub:
    """`objection` says why a node may not join. `note` hears what belongs in the log."""

    def __init__(
        self, wire: Wire, port: int, objection: Callable[[m.Join], str | None], note: Callable[[str], None]
    ) -> None:
        self.timeout_s: float = FREEZE_TIMEOUT_S
        self.deployment, self._objection, self._note = secrets.token_hex(8), objection, note
        self._nodes: dict[str, RemoteNode] = {}
        self._changed, self._closed, self._dropped = threading.Condition(), threading.Event(), 0
        socket = wire.socket(zmq.ROUTER)
        try:
            self.address = wire.listen(socket, "hub", port)
        except zmq.ZMQError as error:
            socket.close()
            raise EngineError(f"cannot listen for nodes at {wire.host}:{port}: {error}; see cluster.address") from None
        with self._changed:
            self._socket = SharedSocket(socket, self._receive)
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def find(self, name: str, timeout_s: float = 0.0) -> RemoteNode | None:
        def joined() -> RemoteNode | None:
            return node if (node := self._nodes.get(name)) and not node.is_leaving else None

        with self._changed:
            return self._changed.wait_for(joined, timeout_s)

    def dismiss(self, name: str) -> None:
        with self._changed:
            if node := self._nodes.pop(name, None):
                node.send(m.Goodbye())
                node.lose("was dismissed")

    def close(self) -> None:
        self._closed.set()
        had_nodes = bool(self._nodes)
        for name in list(self._nodes):
            self.dismiss(name)
        self._socket.close(_GOODBYE_MS)
        time.sleep(0.1 * had_nodes)  # for the goodbyes to leave before this process ends

    def _receive(self, frames: list[bytes]) -> None:
        try:
            peer, payload = frames
            message: m.ToHead = msgspec.msgpack.decode(payload, type=m.ToHead)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self._dropped += 1
            if self._dropped.bit_count() == 1:  # ever more rarely
                self._note(f"Dropped malformed message {self._dropped} from a node: {error!s:.200}")
            return
        with self._changed:
            if isinstance(message, m.Join):
                self._socket.send(peer, msgspec.msgpack.encode(self._admit(peer, message)))
            elif node := next((each for each in self._nodes.values() if each.peer == peer), None):
                node.hear(message)
            else:
                self._socket.send(peer, msgspec.msgpack.encode(m.Forgotten()))

    def _admit(self, peer: bytes, join: m.Join) -> m.Welcome | m.Refusal:
        if join.version != m.own_version():
            objection: str | None = f"it runs tune {join.version}, and the head {m.own_version()}"
        else:
            objection = self._objection(join)
        if objection:
            self._note(text := f"{join.node} at {join.host} was refused: {objection}")
            return m.Refusal(text)
        if earlier := self._nodes.get(join.node):
            if earlier.join.process != join.process and earlier.send(m.Pulse(self.timeout_s)):
                return m.Refusal(f"{join.node} has already joined, from {earlier.join.host}", self.timeout_s + 2)
            self._lose(earlier, "has lost its connection")
        self._nodes[join.node] = RemoteNode(join, peer, self._socket)
        self._note(f"{join.node} has joined from {join.host}")
        self._changed.notify_all()
        return m.Welcome(self.deployment)

    def _pulse(self) -> None:
        """Silence is counted in waits and not by the clock, so a pause of this process is none."""
        while not self._closed.wait(BEAT_S):
            with self._changed:
                for node in list(self._nodes.values()):
                    node.silent_s += BEAT_S
                    if node.silent_s > self.timeout_s:
                        self._lose(node, f"was silent for {node.silent_s:.0f} s")
                    elif not node.send(m.Pulse(self.timeout_s)):
                        self._lose(node, "has left")

    def _lose(self, node: RemoteNode, why: str) -> None:
        del self._nodes[node.join.node]
        self._note(f"{node.join.node} at {node.join.host} {why}")
        node.lose(why)
