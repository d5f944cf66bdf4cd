"""A frontend's connection to a core in another process, and to whatever replaces that."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable

import msgspec
import zmq

from tune.engine.errors import EngineError
from tune.engine.protocol import Abort, EngineInfo, Hello, Load, NewRequest, NewTokens, Order, Outputs


class CoreClient:
    """Blocks until the core has loaded. From then on it delivers on the event loop that last sent or attached.

    If it `resumes`, a new core at the same address is given each unfinished request with its tokens so far.
    """

    def __init__(
        self, address: str, on_tokens: Callable[[list[NewTokens]], None], on_lost: Callable[[], None], resumes: bool
    ) -> None:
        self.load, self.totals = Load(), Counter[str]()  # of the load's counters, over all cores so far
        self.unfinished: dict[str, NewRequest] = {}
        self._address, self._on_tokens, self._on_lost, self._resumes = address, on_tokens, on_lost, resumes
        self._context, self._connections = zmq.Context(), itertools.count()
        self._encode, self._decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Outputs).decode
        self._loop: asyncio.AbstractEventLoop | None = None
        self._connect()
        while self._socket not in zmq.select([self._socket, self._disconnects], [], [])[0]:
            self._hang_up()
            if self.closed:
                raise EngineError("the engine stopped while it was starting")
        self.info = msgspec.msgpack.decode(self._socket.recv(), type=EngineInfo)
        self._greeted = True

    @property
    def closed(self) -> bool:
        return self._context.closed

    @property
    def alive(self) -> bool:
        return self._greeted and not self.closed

    def attach(self) -> None:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._stop_reading()
            self._loop = loop
            loop.add_reader(self._socket.fileno(), self._receive)
            loop.add_reader(self._disconnects.fileno(), self._check_alive)
            loop.call_soon(self._check_alive)
        # ZMQ's descriptor signals only changes, and sending may use one up.
        loop.call_soon(self._receive)

    def send(self, order: Order) -> None:
        match order:
            case NewRequest(request_id):
                self.unfinished[request_id] = msgspec.structs.replace(order, output_token_ids=[])
            case Abort(request_id):
                self.unfinished.pop(request_id, None)
        if self.alive:
            self.attach()
            self._socket.send(self._encode(order))

    def close(self) -> None:
        self._stop_reading()
        self._context.destroy(linger=0)

    def _connect(self) -> None:
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        monitor = f"inproc://disconnects-{next(self._connections)}"
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, monitor)
        self._socket.connect(self._address)
        self._socket.send(self._encode(Hello()))
        self._greeted = False

    def _hang_up(self) -> None:
        """ZMQ would reconnect by itself, but hand the new core what was queued for the old one."""
        if not self._resumes:
            return self.close()
        self._stop_reading()
        self._socket.disable_monitor()
        self._disconnects.close(linger=0)
        self._socket.close(linger=0)
        return self._connect()

    def _receive(self) -> None:
        while not self.closed and _has_message(self._socket):
            if self._greeted:
                self._take(self._decode(self._socket.recv()))
                continue
            self._socket.recv()  # a replacement has the same EngineInfo
            self._greeted = True
            for request in self.unfinished.values():
                self._socket.send(self._encode(request))

    def _take(self, outputs: Outputs) -> None:
        for name in ("preemptions", "drafts", "draft_tokens", "accepted_tokens"):
            self.totals[name] += getattr(outputs.load, name) - getattr(self.load, name)
        self.load = outputs.load
        for new in outputs.tokens:
            if new.finish_reason:
                self.unfinished.pop(new.request_id, None)
            elif request := self.unfinished.get(new.request_id):
                request.output_token_ids += new.token_ids
        self._on_tokens(outputs.tokens)

    def _check_alive(self) -> None:
        if self.closed or not _has_message(self._disconnects):
            return
        self._receive()
        had_requests, self.load = self._greeted, Load()
        self._hang_up()
        if not self.closed:
            self.attach()
        if had_requests:
            self._on_lost()

    def _stop_reading(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._disconnects.fileno())
        self._loop = None


def _has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN.value)
