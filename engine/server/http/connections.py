"""Closes the connections of clients that do nothing, or whose headers never end. uvicorn has no limit for most."""

from collections.abc import Iterable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
_DROPPED_BYTES_PER_S = 100 << 20  # by all connections together
_TLS_CLOSE_S = 2.0  # closing TLS waits for an answer, which a client's idle pool never gives


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a limit on what lies between two bodies: mostly a request's line and headers.

    The rest of a refused body is read and dropped, so that its client gets to see the refusal. That is rate-limited, or
    many such clients would fill each pass of the event loop.
    """

    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's line and headers are larger than {MAX_HEAD_BYTES >> 10} KiB.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
        if self.cycle.response_complete:
            shared = self.app_state  # by all connections
            now = self.loop.time()
            shared["dropped_by"] = max(shared.get("dropped_by", now), now) + len(body) / _DROPPED_BYTES_PER_S
            if not self.flow.read_paused:
                self.flow.pause_reading()
                self.loop.call_at(shared["dropped_by"], self._read_on)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()


class ConnectionWatch:
    """Closes idle and stalled connections, which it is shown as uvicorn's protocol objects."""

    def __init__(self) -> None:
        self._seen: dict[Any, tuple[object, float]] = {}  # each one's state, and since when it has had it

    def sweep(self, connections: Iterable[Any], now: float, idle_s: float, stalled_s: float) -> None:
        """Closes the connections whose state has not changed for too long.

        `idle_s` is the limit between requests. `stalled_s` is that for a request left half sent, or a response left
        unread.
        """
        seen = self._seen
        self._seen = {}
        for connection in list(connections):
            cycle = connection.cycle  # uvicorn's record of the latest request
            unsent = connection.transport.get_write_buffer_size()
            if connection.flow.write_paused:  # with TLS, the size leaves out what is already encrypted
                unsent += 1
            is_answering = cycle is not None and not cycle.response_complete
            if is_answering and not (cycle.more_body or unsent):
                continue  # the client waits for us
            state = (cycle, is_answering, unsent)
            before, since = seen.get(connection, (None, now))
            if state != before:
                since = now
            self._seen[connection] = (state, since)
            if is_answering or unsent:
                if now - since >= stalled_s:
                    connection.transport.abort()
            elif now - since >= idle_s + _TLS_CLOSE_S:
                connection.transport.abort()
            elif now - since >= idle_s and not connection.transport.is_closing():
                connection.transport.close()
