"""A frontend's connection to one core."""

import asyncio
import time
from collections.abc import Callable

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from tune.engine.frontend.routing.socket_reader import SocketReader
from tune.engine.protocol import CoreOutputs, CoreRequest, NewRequest, ReplicaInfo
from tune.engine.runtime.wire import Wire, watch

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CoreOutputs).decode


class CoreClient:
    """Sends messages to one core, and reports its outputs and whether it is connected.

    A client serves one connection, and is replaced when that drops. ZMQ would reconnect by itself, but would not say
    which messages were lost.
    """

    def __init__(
        self,
        wire: Wire,
        replica: ReplicaInfo,
        on_outputs: Callable[["CoreClient", CoreOutputs], None],
        on_connection_change: Callable[["CoreClient"], None],
    ) -> None:
        self.replica = replica
        self.is_up = False
        self.num_sent = 0  # requests
        self.num_received = 0  # of those, as the core last reported
        self._on_outputs = on_outputs
        self._on_connection_change = on_connection_change
        socket = wire.socket(zmq.DEALER)
        monitor = watch(socket, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self.events = SocketReader(monitor, self._read_event)
        self._outputs = SocketReader(wire.connect(socket, replica.address), self._read_outputs)

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self.events.attach(loop)
        self._outputs.attach(loop)

    def send(self, message: CoreRequest) -> None:
        if isinstance(message, NewRequest) and message.arrived_at is not None:  # the core may have another clock
            message = msgspec.structs.replace(message, arrived_at=message.arrived_at - time.monotonic())
        self._outputs.socket.send(_encode(message))
        self._outputs.attach(asyncio.get_running_loop())

    def close(self) -> None:
        if not self._outputs.socket.closed:
            self._outputs.socket.disable_monitor()
        self.events.close()
        self._outputs.close()

    def _read_outputs(self) -> None:
        outputs = _decode(self._outputs.socket.recv())
        self.num_received = outputs.taken
        self._on_outputs(self, outputs)

    def _read_event(self) -> None:
        is_up = recv_monitor_message(self.events.socket)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if is_up or self.is_up:
            self._outputs.read_all()  # what a lost core sent last still counts
            self.is_up = is_up
            self._on_connection_change(self)
