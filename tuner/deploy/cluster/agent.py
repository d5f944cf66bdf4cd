"""A node's side of a cluster: runs what the head asks for, and nothing once it has lost the head."""

import contextlib
import functools
import math
import os
import queue
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import zmq
from msgspec.structs import replace
from zmq.utils.monitor import parse_monitor_message

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, EngineError, Failure
from tune.engine.models.drafts.files import fetch
from tune.engine.runtime.children import (
    FREEZE_TIMEOUT_S,
    Child,
    Ended,
    Event,
    Printed,
    Surroundings,
    make_socket_folder,
)
from tune.engine.runtime.messages import BEAT_S, Beat, Drain, Instruction
from tune.engine.runtime.wire import SharedSocket, Wire, watch
from tune.tuner.deploy.cluster import messages as m
from tune.tuner.recipe import fingerprints

_JOIN_EVERY_S = 3.0
_HANG_UPS = 3  # in a row and before any handshake: then the head has another key


@dataclass
class _Task:
    """A process, from the order to start it. Its model may have to be downloaded first."""

    child: Child | None = None
    is_killed: bool = False
    unsent: list[Instruction] = field(default_factory=list)


class _Membership:
    """One connection to the head, with the processes that were started over it."""

    def __init__(self, wire: Wire, head: str) -> None:
        self.inbox = queue.SimpleQueue[m.ToNode | int]()  # a number is an event of the socket
        self.tasks: dict[int, _Task] = {}
        self.timeout_s: float = FREEZE_TIMEOUT_S
        self._wire, self._lock, self._socket = wire, threading.Lock(), wire.socket(zmq.DEALER)
        events = watch(self._socket, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._events = SharedSocket(events, lambda frames: self.inbox.put(parse_monitor_message(frames)["event"]))
        self._head = SharedSocket(wire.connect(self._socket, head), self._receive)

    def send(self, message: m.ToHead) -> None:
        self._head.send(msgspec.msgpack.encode(message))

    def obey(self, order: m.ToNode) -> None:
        with self._lock:
            match order:
                case m.Pulse(timeout_s):
                    self.timeout_s = timeout_s
                    for child in filter(None, (each.child for each in self.tasks.values())):
                        child.freeze_timeout_s = timeout_s
                case m.Start(number):
                    self.tasks[number] = _Task()
                    threading.Thread(target=self._start, args=(order, self.tasks[number]), daemon=True).start()
                case m.Tell(number, instruction) if task := self.tasks.get(number):
                    task.child.tell(instruction) if task.child else task.unsent.append(instruction)
                case m.Kill(number) if task := self.tasks.get(number):
                    task.is_killed = True
                    task.child.kill() if task.child else self._hear(number, Ended(EngineError("it was stopped")))

    def close(self) -> None:
        """Returns once its processes have ended."""
        for number in list(self.tasks):
            self.obey(m.Kill(number))
        while self.tasks:
            time.sleep(0.02)
        self._head.close()
        self._events.close()

    def _receive(self, frames: list[bytes]) -> None:
        with contextlib.suppress(msgspec.DecodeError):  # from a head of another version, which also refuses this node
            self.inbox.put(msgspec.msgpack.decode(frames[0], type=m.ToNode))

    def _start(self, order: m.Start, task: _Task) -> None:
        hear = functools.partial(self._hear, order.number)
        try:
            folder = fetch(config := EngineConfig.model_validate_json(order.launch.config_json))
            if folder and (own := fingerprints.of_folder(folder)) != order.model:
                raise ConfigError(f"the files of {config.model.name} differ from the head's: {own} and {order.model}")
            launch = replace(order.launch, wire=self._wire, model_folder=str(folder) if folder else None)
            with self._lock:
                if not task.is_killed:
                    task.child = Child(order.role, launch, hear, Surroundings(os.environ))
                    self.send(m.Heard(order.number, m.Spawned(task.child.processes[0].pid)))
                    for instruction in task.unsent:
                        task.child.tell(instruction)
        except (ConfigError, EngineError) as error:
            hear(Ended(error))
        except OSError as error:
            hear(Ended(EngineError(f"the {order.role} cannot start: {error}")))

    def _hear(self, number: int, event: Event) -> None:
        if isinstance(event, Ended):
            self.send(m.Heard(number, Failure.of(event.error)))
            self.tasks.pop(number, None)
        elif not isinstance(event, Beat | Drain):
            self.send(m.Heard(number, m.Line(event.line) if isinstance(event, Printed) else event))


class Agent:
    def __init__(
        self, node: str, settings: dict[str, str], own_host: str, key: bytes, say: Callable[[str], None]
    ) -> None:
        self._join = m.Join(m.own_version(), node, own_host, settings, secrets.token_hex(8))
        self._key, self._say, self._leaves_at = key, say, math.inf

    def leave(self, grace_s: float) -> None:
        """`run` returns once the head has drained this node's replicas."""
        self._leaves_at = min(self._leaves_at, time.monotonic() + grace_s)

    def run(self, head: str, timeout_s: float, rejoins: bool) -> None:
        """Returns when the head says goodbye. `timeout_s` limits only the first wait for it."""
        wire = Wire(make_socket_folder(), self._join.host, self._key)
        deadline, self._refused_at = time.monotonic() + timeout_s, math.inf
        try:
            while self._leaves_at == math.inf:
                with contextlib.closing(_Membership(wire, f"tcp://{head}")) as membership:
                    if self._is_welcomed(membership, head):
                        self._say(f"Joined {head} as {self._join.node}, from {self._join.host}")
                        if not self._serve(membership) or not rejoins:
                            return
                        self._say("Lost the head. This node's engines stop, and it tries to join again.")
                        deadline, self._refused_at = math.inf, math.inf
                    elif time.monotonic() > deadline:
                        raise EngineError(f"no head answered at {head} within cluster.join_timeout")
        finally:
            shutil.rmtree(wire.folder, ignore_errors=True)

    def _is_welcomed(self, membership: _Membership, head: str) -> bool:
        membership.send(self._join)
        hang_ups, end = 0, time.monotonic() + _JOIN_EVERY_S
        with contextlib.suppress(queue.Empty):
            while (left_s := end - time.monotonic()) > 0:
                match membership.inbox.get(timeout=left_s):
                    case zmq.EVENT_DISCONNECTED if (hang_ups := hang_ups + 1) == _HANG_UPS:
                        raise ConfigError(f"{head} hangs up: it is no head of tune, or has another TUNE_CLUSTER_SECRET")
                    case m.Refusal(text, retry_s):
                        self._refused_at = min(self._refused_at, time.monotonic())
                        if time.monotonic() - self._refused_at >= retry_s:
                            raise ConfigError(text)
                    case m.Welcome(deployment):
                        self._join = replace(self._join, deployment=deployment)
                        return True
        return False

    def _serve(self, membership: _Membership) -> bool:
        """Returns whether the head was lost."""
        silent_s, pulsed_at, has_told = 0.0, 0.0, False
        while silent_s <= membership.timeout_s:
            if (now := time.monotonic()) - pulsed_at > BEAT_S / 2:
                pulsed_at = now
                membership.send(m.Pulse())
            if self._leaves_at < math.inf:
                if not membership.tasks or now > self._leaves_at:
                    return False
                if not has_told:
                    has_told = True
                    membership.send(m.Leaving(self._leaves_at - now))
            try:
                message, silent_s = membership.inbox.get(timeout=BEAT_S), 0.0
            except queue.Empty:
                silent_s += BEAT_S
                continue
            if isinstance(message, m.Goodbye):
                self._say("The head has stopped the deployment.")
                return False
            if isinstance(message, m.Forgotten) or message == zmq.EVENT_DISCONNECTED:
                break
            if not isinstance(message, int):
                membership.obey(message)
        return True
