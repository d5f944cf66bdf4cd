"""Reads a ZMQ socket from an asyncio event loop."""

import asyncio
import time
from collections.abc import Callable

from tune.engine.runtime.wire import Socket, has_message

_LONGEST_READ_S = 0.01  # a core that sends faster than this process reads must not hold the event loop


class SocketReader:
    """Calls `on_message` whenever a socket has a message. The callback must receive that message."""

    def __init__(self, socket: Socket, on_message: Callable[[], None]) -> None:
        self.socket = socket
        self._on_message = on_message
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_read_scheduled = False

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """Reads on `loop` from now on.

        Call it again after each send: ZMQ's descriptor is edge-triggered, and sending may use up an edge.
        """
        if loop is not self._loop:
            self._detach()
            self._loop = loop
            loop.add_reader(self.socket.fileno(), self._read_for_a_while)
        self._schedule_read()

    def read_all(self) -> None:
        """Handles all waiting messages now. It needs no event loop."""
        while not self.socket.closed and has_message(self.socket):
            self._on_message()

    def close(self) -> None:
        if not self.socket.closed:
            self._detach()
            self.socket.close()

    def _schedule_read(self) -> None:
        if self._loop and not self._is_read_scheduled:
            self._is_read_scheduled = True
            self._loop.call_soon(self._scheduled_read)

    def _scheduled_read(self) -> None:
        self._is_read_scheduled = False
        self._read_for_a_while()

    def _read_for_a_while(self) -> None:
        deadline = time.monotonic() + _LONGEST_READ_S
        while not self.socket.closed and has_message(self.socket):
            if time.monotonic() > deadline:
                self._schedule_read()
                break
            self._on_message()

    def _detach(self) -> None:
        self._is_read_scheduled = False
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self.socket.fileno())
        self._loop = None
