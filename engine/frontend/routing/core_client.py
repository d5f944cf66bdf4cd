"""A frontend's connection to one core."""

import asyncio
import time
from collections.abc import Callable

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from tune.engine.protocol import CoreOutputs, CoreRequest, ReplicaInfo
from tune.engine.runtime.wire import Socket, Wire, has_message, watch

_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(CoreOutputs).decode

_LONGEST_READ_S = 0.01  # a core that sends faster than this process reads must not hold the event loop


class Reading:
    """Calls `on_message` on an event loop for as long as a socket has messages."""

    def __init__(self, socket: Socket, on_message: Callable[[], None]) -> None:
        self.socket, self._on_message = socket, on_message
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_due = False

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """Call it again after a send: ZMQ's descriptor signals only changes, and sending may use one up."""
        if loop is not self._loop:
            self._detach()
            self._loop = loop
            loop.add_reader(self.socket.fileno(), self._read_for_a_while)
        self._read_soon()

    def read(self) -> None:
        while not self.socket.closed and has_message(self.socket):
            self._on_message()

    def close(self) -> None:
        if not self.socket.closed:
            self._detach()
            self.socket.close()

    def _read_soon(self) -> None:
        if self._loop and not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._read_as_due)

    def _read_as_due(self) -> None:
        self._is_due = False
        self._read_for_a_while()

    def _read_for_a_while(self) -> None:
        deadline = time.monotonic() + _LONGEST_READ_S
        while not self.socket.closed and has_message(self.socket):
            if time.monotonic() > deadline:
                self._read_soon()
                break
            self._on_message()

    def _detach(self) -> None:
        self._is_due = False
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self.socket.fileno())
        self._loop = None


class CoreClient:
    """It is good for one connection. ZMQ would reconnect by itself, but say nothing of what was lost."""

    def __init__(
        self,
        wire: Wire,
        member: ReplicaInfo,
        on_outputs: Callable[["CoreClient", CoreOutputs], None],
        on_change: Callable[["CoreClient"], None],
    ) -> None:
        self.member, self.is_up = member, False
        self.sent = self.taken = 0  # requests
        self._on_outputs, self._on_change = on_outputs, on_change
        socket = wire.socket(zmq.DEALER)
        self.events = Reading(watch(socket, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED), self._take_event)
        self._outputs = Reading(wire.connect(socket, member.address), self._take_outputs)

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self.events.attach(loop)
        self._outputs.attach(loop)

    def send(self, order: CoreRequest) -> None:
        self._outputs.socket.send(_encode(order))
        self._outputs.attach(asyncio.get_running_loop())

    def close(self) -> None:
        if not self._outputs.socket.closed:
            self._outputs.socket.disable_monitor()
        self.events.close()
        self._outputs.close()

    def _take_outputs(self) -> None:
        outputs = _decode(self._outputs.socket.recv())
        self.taken = outputs.taken
        self._on_outputs(self, outputs)

    def _take_event(self) -> None:
        is_up = recv_monitor_message(self.events.socket)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if is_up or self.is_up:
            self._outputs.read()
            self.is_up = is_up
            self._on_change(self)
