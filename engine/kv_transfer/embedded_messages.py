"""What the embedded store and its clients exchange: a call for each method of `Store`, answered with its result.

Calls carry the size limit and the lease's duration, so that a store outlives an update that changes them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

import msgspec
import zmq
from msgspec import Struct

from tune.engine.config.kv_store import EMBEDDED_STORE_SCHEME
from tune.engine.runtime.wire import Socket

# A message is cut into frames of at most this size, which is all that a peer without the password can make the store
# buffer. A usual batch of entries fits in one.
MAX_FRAME_BYTES = 8 << 20


class StoreAddress(NamedTuple):
    """Where an embedded store listens. Engines are told of it as a kv_store.url."""

    endpoint: str  # ipc://PATH or tcp://HOST:PORT
    password: str = ""  # with TCP

    @property
    def url(self) -> str:
        transport, _, location = self.endpoint.partition("://")
        if transport == "ipc":
            return f"{EMBEDDED_STORE_SCHEME}://{quote(location)}"
        return f"{EMBEDDED_STORE_SCHEME}://:{self.password}@{location}"

    @classmethod
    def from_url(cls, url: str) -> Self:
        parts = urlsplit(url)
        if parts.hostname:
            return cls(f"tcp://{parts.hostname}:{parts.port}", parts.password or "")
        return cls(f"ipc://{unquote(parts.path)}")


class GetEntries(Struct, tag=True):
    """A call of `Store.get`."""

    keys: Sequence[str]


class HoldEntries(Struct, tag=True):
    """A call of `Store.hold`."""

    keys: Sequence[str]
    lease: str | None
    lease_s: float


class PutEntries(Struct, tag=True):
    """A call of `Store.put`. The answer says whether there was room."""

    entries: dict[str, bytes]
    max_bytes: int


class DeleteEntries(Struct, tag=True):
    """A call of `Store.delete`."""

    keys: Sequence[str]


class ReleaseLease(Struct, tag=True):
    """A call of `Store.release`."""

    lease: str


class GetUsage(Struct, tag=True):
    """A call of `Store.usage`."""


StoreCall = GetEntries | HoldEntries | PutEntries | DeleteEntries | ReleaseLease | GetUsage


class Sender:
    """Sends messages on a socket. It encodes them in one buffer, since fresh pages would cost more than the copy."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._encoder = msgspec.msgpack.Encoder()
        self._buffer = bytearray()

    def send(self, message: object, peer: bytes | None = None) -> None:
        """Never blocks. A ROUTER socket needs the `peer`."""
        self._encoder.encode_into(message, self._buffer)
        encoded = memoryview(self._buffer)
        frames = [encoded[start : start + MAX_FRAME_BYTES] for start in range(0, len(encoded), MAX_FRAME_BYTES)]
        self._socket.send_multipart(frames if peer is None else [peer, *frames], zmq.NOBLOCK)


def decode(frames: Sequence[zmq.Frame], kind: Any) -> Any:
    encoded = frames[0].buffer if len(frames) == 1 else b"".join(frame.buffer for frame in frames)
    return msgspec.msgpack.decode(encoded, type=kind)
