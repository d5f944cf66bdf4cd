"""The client of the embedded KV store."""

import contextlib
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.kv_store import KvStoreConfig
from tune.engine.kv_transfer import embedded_messages as messages
from tune.engine.kv_transfer.embedded_messages import StoreAddress, StoreCall
from tune.engine.kv_transfer.interface import STORE_IS_FULL, StoreUsage
from tune.engine.runtime.wire import Wire, has_message, watch

_MAX_POLL_MS = 2**31 - 1  # ZMQ takes a C int
# The socket events that end a connection, and what each means.
_FAILURES = {
    zmq.EVENT_CLOSED: "nothing listens at {}",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the password for {} is wrong",
    zmq.EVENT_DISCONNECTED: "the connection to {} was closed",
}


class _Connection:
    """A connection to the store, for one call at a time.

    ZMQ would hide a failure and reconnect. Here it is an error at once, since recomputing is quicker than waiting.
    """

    def __init__(self, address: StoreAddress) -> None:
        self._endpoint = address.endpoint
        self._socket = Wire(folder="").socket(zmq.DEALER)
        self._socket.reconnect_ivl = -1
        self._socket.handshake_ivl = 0  # the call's own timeout covers a store that is still starting
        if address.password:
            self._socket.plain_username = b"tune"
            self._socket.plain_password = address.password.encode()
        self._sender = messages.Sender(self._socket)
        self._failures = watch(self._socket, sum(_FAILURES))
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._failures, zmq.POLLIN)
        try:
            self._socket.connect(address.endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise OSError(str(error)) from None

    @property
    def has_failed(self) -> bool:
        return has_message(self._failures)

    def call(self, call: StoreCall, answer_type: Any, timeout_s: float) -> Any:
        """After an error the connection must be closed, or a late answer would be taken for the next call's."""
        with contextlib.suppress(zmq.Again):  # it has failed, and the event that says how is on its way
            self._sender.send(call)
        readable = dict(self._poller.poll(min(round(1000 * timeout_s), _MAX_POLL_MS)))
        if self._socket in readable:
            try:
                return messages.decode(self._socket.recv_multipart(copy=False), answer_type)
            except msgspec.DecodeError as error:
                raise OSError(f"a malformed answer came from {self._endpoint}: {error}") from None
        if self._failures in readable:
            event = recv_monitor_message(self._failures)["event"]
            raise OSError(_FAILURES[zmq.Event(event)].format(self._endpoint))
        raise TimeoutError(f"timed out at {self._endpoint}")

    def close(self) -> None:
        self._socket.disable_monitor()  # first, since ZMQ's thread blocks on an event that has no reader
        self._failures.close()
        self._socket.close()


class EmbeddedStoreClient:
    """A `Store` in tune's own store process. Each call borrows a connection, so calls on several threads overlap."""

    def __init__(self, settings: KvStoreConfig) -> None:
        self._address = StoreAddress.from_url(settings.url or "")
        self._max_bytes = settings.max_bytes
        self._lease_s = parse_duration_s(settings.lease)
        self._timeout_s = parse_duration_s(settings.timeout)
        self._idle = deque[_Connection]()
        weakref.finalize(self, _close_all, self._idle)

    def get(self, keys: Sequence[str]) -> list[memoryview | None]:
        """Returns views of the received message, which spares a copy."""
        entries: list[memoryview | None] = self._call(messages.GetEntries(keys), list[memoryview | None])
        return entries

    def hold(self, keys: Sequence[str], lease: str | None) -> list[bool]:
        present: list[bool] = self._call(messages.HoldEntries(keys, lease, self._lease_s), list[bool])
        return present

    def put(self, entries: Mapping[str, bytes]) -> None:
        had_room = self._call(messages.PutEntries(dict(entries), self._max_bytes), bool)
        if not had_room:
            raise OSError(STORE_IS_FULL)

    def delete(self, keys: Sequence[str]) -> None:
        self._call(messages.DeleteEntries(keys), None)

    def release(self, lease: str) -> None:
        self._call(messages.ReleaseLease(lease), None)

    def usage(self) -> StoreUsage:
        usage: StoreUsage = self._call(messages.GetUsage(), StoreUsage)
        return usage

    def _call(self, call: StoreCall, answer_type: Any) -> Any:
        connection = self._borrow_connection()
        try:
            answer = connection.call(call, answer_type, self._timeout_s)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return answer

    def _borrow_connection(self) -> _Connection:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return _Connection(self._address)
            if not connection.has_failed:
                return connection
            connection.close()  # the store has ended since, and may be back


def _close_all(connections: deque[_Connection]) -> None:
    while connections:
        connections.pop().close()
