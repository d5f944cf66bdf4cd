"""The embedded KV service's process. It speaks enough of the Redis protocol for service.py, and keeps all in memory."""

import asyncio
import contextlib
import functools
import hmac
import socket
import time
from collections import Counter, OrderedDict
from typing import Any
from urllib.parse import urlsplit

import hiredis

from tune.engine.config.schema import EngineConfig
from tune.engine.runtime.child_main import Parent
from tune.engine.runtime.messages import BEAT_S, Launch, Ready

_MAX_CALL_BYTES = 512 << 20
# Of a peer that has not yet given the password.
_MAX_GREETING_BYTES, _GREETING_S = 1024, 5.0

Reply = list[bytes | int | None]


class Entries:
    """The calls of service.py's script."""

    def __init__(self) -> None:
        self._values, self._size_bytes = OrderedDict[bytes, bytes](), 0  # the least recently used first
        self._leases, self._holds = dict[bytes, tuple[float, set[bytes]]](), Counter[bytes]()

    def call(self, op: bytes, arguments: list[bytes]) -> Reply:
        match op, arguments:
            case b"get", keys:
                return [self._values[key] if self._touch(key) else None for key in keys]
            case b"hold", [lease, lease_ms, *keys]:
                if lease:
                    _, held = self._leases.get(lease, (0.0, set()))
                    self._holds.update(set(keys) - held)
                    self._leases[lease] = (time.monotonic() + int(lease_ms) / 1000, held.union(keys))
                return [int(self._touch(key)) for key in keys]
            case b"put", [max_bytes, *pairs]:
                return [int(all(map(functools.partial(self._put, int(max_bytes)), pairs[::2], pairs[1::2])))]
            case b"delete", keys:
                for key in keys:
                    self._drop(key)
            case b"release", [lease]:
                self._release(lease)
            case b"usage", []:
                return [self._size_bytes, len(self._leases)]
            case _:
                raise ValueError("unknown call")
        return []

    def expire(self) -> None:
        for lease in [lease for lease, (expiry, _) in self._leases.items() if expiry < time.monotonic()]:
            self._release(lease)

    def _touch(self, key: bytes) -> bool:
        if is_there := key in self._values:
            self._values.move_to_end(key)
        return is_there

    def _put(self, max_bytes: int, key: bytes, value: bytes) -> bool:
        self._drop(key)
        victims, lacking = [], self._size_bytes + len(value) - max_bytes
        for old, old_value in self._values.items():
            if lacking <= 0:
                break
            if old not in self._holds:
                victims.append(old)
                lacking -= len(old_value)
        if lacking > 0:
            return False
        for victim in victims:
            self._drop(victim)
        self._values[key] = value
        self._size_bytes += len(value)
        return True

    def _drop(self, key: bytes) -> None:
        self._size_bytes -= len(self._values.pop(key, b""))

    def _release(self, lease: bytes) -> None:
        for key in self._leases.pop(lease, (0.0, ()))[1]:
            self._holds[key] -= 1
            if not self._holds[key]:
                del self._holds[key]


class _Connection(asyncio.Protocol):
    def __init__(self, entries: Entries, password: bytes) -> None:
        self._entries, self._password, self._is_known = entries, password, not password
        self._reader, self._greeting, self._unparsed_bytes = hiredis.Reader(), b"", 0

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        asyncio.get_running_loop().call_later(_GREETING_S, lambda: self._is_known or transport.abort())

    def data_received(self, data: bytes) -> None:
        if not self._is_known:
            return self._greet(data)
        self._unparsed_bytes += len(data)
        try:
            self._reader.feed(data)
            while (command := self._reader.gets()) is not False:
                self._unparsed_bytes = 0
                self._transport.write(self._answer(command))
        except (hiredis.HiredisError, ValueError, TypeError, MemoryError):
            self._transport.abort()
        return self._transport.abort() if self._unparsed_bytes > _MAX_CALL_BYTES else None

    def _greet(self, data: bytes) -> None:
        """A stranger's bytes never reach the parser."""
        self._greeting += data
        if self._greeting.count(b"\n") < 5 and len(self._greeting) < _MAX_GREETING_BYTES:
            return
        self._is_known = hmac.compare_digest(self._greeting, _encoded([b"AUTH", self._password]))
        self._transport.write(b"+OK\r\n" if self._is_known else b"-WRONGPASS the password is wrong\r\n")
        if not self._is_known:
            self._transport.close()

    def _answer(self, command: Any) -> bytes:
        match command:
            case [b"EVALSHA", _, b"0", op, *arguments]:
                return _encoded(self._entries.call(op, arguments))
        return b"-ERR unknown command\r\n"


def _encoded(reply: Reply) -> bytes:
    parts = [b"*%d\r\n" % len(reply)]
    for each in reply:
        if isinstance(each, bytes):
            parts += (b"$%d\r\n" % len(each), each, b"\r\n")
        else:
            parts.append(b"$-1\r\n" if each is None else b":%d\r\n" % each)
    return b"".join(parts)


async def _serve(listener: socket.socket, password: bytes, parent: Parent) -> None:
    entries = Entries()
    server = await asyncio.get_running_loop().create_server(lambda: _Connection(entries, password), sock=listener)
    parent.ready(Ready())
    with contextlib.closing(server):
        while True:
            await asyncio.sleep(0.9 * BEAT_S)
            entries.expire()
            parent.turned()


def main(launch: Launch, parent: Parent) -> None:
    assert launch.listener_fd is not None
    password = urlsplit(EngineConfig.model_validate_json(launch.config_json).kv_store.url or "").password or ""
    asyncio.run(_serve(socket.socket(fileno=launch.listener_fd), password.encode(), parent))
