"""A frontend's connection to a core in another process."""

import asyncio
from collections.abc import Callable

import msgspec
import zmq

from tune.engine.errors import EngineError
from tune.engine.protocol import EngineInfo, Hello, NewTokens, Order


class CoreClient:
    """Blocks until the core has loaded. From then on it delivers on the event loop that last sent."""

    def __init__(self, address: str, on_tokens: Callable[[list[NewTokens]], None], on_lost: Callable[[], None]) -> None:
        self._on_tokens, self._on_lost = on_tokens, on_lost
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.connect(address)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(list[NewTokens]).decode
        self._loop: asyncio.AbstractEventLoop | None = None
        self._socket.send(self._encode(Hello()))
        if self._socket not in zmq.select([self._socket, self._disconnects], [], [])[0]:
            self.close()
            raise EngineError("the engine stopped while it was starting")
        self.info = msgspec.msgpack.decode(self._socket.recv(), type=EngineInfo)

    @property
    def alive(self) -> bool:
        return not self._socket.closed and not _has_message(self._disconnects)

    def send(self, message: Order) -> None:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._stop_reading()
            self._loop = loop
            loop.add_reader(self._socket.fileno(), self._receive)
            loop.add_reader(self._disconnects.fileno(), self._check_alive)
        self._socket.send(self._encode(message))
        # ZMQ's descriptor signals only changes, and sending may have used one up.
        loop.call_soon(self._receive)
        loop.call_soon(self._check_alive)

    def close(self) -> None:
        self._stop_reading()
        self._context.destroy(linger=0)

    def _receive(self) -> None:
        while not self._socket.closed and _has_message(self._socket):
            self._on_tokens(self._decode(self._socket.recv()))

    def _check_alive(self) -> None:
        if not self.alive:
            self._stop_reading()
            self._on_lost()

    def _stop_reading(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._disconnects.fileno())
        self._loop = None


def _has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN.value)
