"""The embedded KV store's process. One thread answers the calls of all clients, from memory."""

import hmac
import sys
import time

import msgspec
import zmq

from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer import embedded_messages as messages
from tune.engine.kv_transfer.embedded_messages import StoreAddress, StoreCall
from tune.engine.kv_transfer.leased_lru import LeasedLru
from tune.engine.runtime.child_main import ParentConnection
from tune.engine.runtime.messages import LONGEST_WAIT_S, LaunchArgs, Ready
from tune.engine.runtime.wire import Wire

_HANDSHAKE_MS = 5_000  # a peer that has not given the password by then is cut off
_TICK_S = LONGEST_WAIT_S  # how often leases expire
_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # where ZMQ asks whether to admit a peer (its RFC 27)


class StoreServer:
    """The embedded store's server: a `LeasedLru` behind a ROUTER on the listening socket that the parent holds."""

    def __init__(self, address: StoreAddress, listener_fd: int) -> None:
        self._cache = LeasedLru()
        self._password = address.password.encode()
        self._next_tick_at = 0.0
        self._malformed_calls = 0

        wire = Wire(folder="")  # without a key, so without CURVE
        self._logins = wire.socket(zmq.REP)
        self._logins.bind(_ZAP_ENDPOINT)
        self._calls = wire.socket(zmq.ROUTER)
        self._calls.maxmsgsize = messages.MAX_FRAME_BYTES
        self._calls.handshake_ivl = _HANDSHAKE_MS
        if address.password:
            self._calls.plain_server = True
            self._calls.zap_domain = b"tune"
        self._calls.use_fd = listener_fd
        self._calls.bind(address.endpoint)
        self._sender = messages.Sender(self._calls)

        self._poller = zmq.Poller()
        self._poller.register(self._logins, zmq.POLLIN)
        self._poller.register(self._calls, zmq.POLLIN)

    def turn(self) -> None:
        """Waits for at most a tick, and handles what has come."""
        readable = dict(self._poller.poll(round(1000 * _TICK_S)))
        now = time.monotonic()
        if now >= self._next_tick_at:
            self._cache.expire_leases(now)
            self._next_tick_at = now + _TICK_S
        if self._logins in readable:
            self._check_login()
        if self._calls in readable:
            self._answer_call(now)

    def _check_login(self) -> None:
        """pyzmq's own authenticator does not compare passwords in constant time."""
        version, request_id, *_, password = self._logins.recv_multipart()
        status = b"200" if hmac.compare_digest(password, self._password) else b"400"
        self._logins.send_multipart([version, request_id, status, b"", b"", b""])

    def _answer_call(self, now: float) -> None:
        peer, *frames = self._calls.recv_multipart(copy=False)
        try:
            call: StoreCall = messages.decode(frames, StoreCall)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self._malformed_calls += 1
            if self._malformed_calls.bit_count() == 1:  # at powers of two, so that they cannot flood the log
                print(f"Dropped malformed message {self._malformed_calls}: {error!s:.200}", file=sys.stderr)
            return
        answer = self._execute(call, now)
        try:
            self._sender.send(answer, peer.bytes)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # those mean that the client has given up
                raise

    def _execute(self, call: StoreCall, now: float) -> object:
        cache = self._cache
        match call:
            case messages.GetEntries(keys):
                return [cache.get(key) for key in keys]
            case messages.HoldEntries(keys, lease, lease_s):
                if lease:
                    cache.lease(lease, keys, expires_at=now + lease_s)
                return [cache.get(key) is not None for key in keys]
            case messages.PutEntries(entries, max_bytes):
                return all(cache.put(key, entry, max_bytes) for key, entry in entries.items())
            case messages.DeleteEntries(keys):
                for key in keys:
                    cache.delete(key)
            case messages.ReleaseLease(lease):
                cache.release(lease)
            case messages.GetUsage():
                return cache.usage
        return None


def main(launch: LaunchArgs, parent: ParentConnection) -> None:
    url = EngineConfig.model_validate_json(launch.config_json).kv_store.url
    assert url and launch.listener_fd is not None
    server = StoreServer(StoreAddress.from_url(url), launch.listener_fd)
    parent.ready(Ready())
    while True:
        server.turn()
        parent.mark_alive()
