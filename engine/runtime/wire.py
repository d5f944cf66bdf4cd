"""ZMQ sockets between tune's processes. On one machine a private folder guards them, and between machines CURVE."""

import contextlib
import functools
import hashlib
import os
import select
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

import zmq
from msgspec import Struct
from zmq.utils import z85

Socket = zmq.Socket[bytes]

_MAX_FRAME_BYTES = 256 << 20
_MAX_SOCKETS = 8192
_PING_MS, _PING_TIMEOUT_MS = 5_000, 30_000


def key_of(secret: str) -> bytes:
    """Slow on purpose, since a recorded handshake lets anyone test guesses."""
    return hashlib.scrypt(os.fsencode(secret), salt=b"tune cluster", n=1 << 14, r=8, p=1, dklen=32)


class Wire(Struct, frozen=True):
    """How a process reaches the others of its deployment. A socket's queues have no limit: a full one would drop."""

    folder: str  # only its owner can enter it
    host: str | None = None  # with several machines: this one's address, and the key that all have
    key: bytes | None = None

    def local_address(self, name: str) -> str:
        return f"ipc://{self.folder}/{name}"

    def remove(self, name: str) -> None:
        """Clears away the sockets and folders whose names begin so."""
        for path in Path(self.folder).glob(f"{name}*"):
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def listen(self, socket: Socket, name: str, port: int = 0) -> str:
        """Returns the address."""
        if self.key:
            socket.curve_secretkey, socket.curve_server = _key_pair(self.key, b"server")[1], True
            socket.maxmsgsize, socket.zap_domain = _MAX_FRAME_BYTES, b"tune"
        socket.bind(f"tcp://{self.host}:{port or '*'}" if self.key else self.local_address(name))
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def connect(self, socket: Socket, address: str) -> Socket:
        if address.startswith("tcp:"):
            assert self.key
            socket.curve_publickey, socket.curve_secretkey = _key_pair(self.key, b"client")
            socket.curve_serverkey = _key_pair(self.key, b"server")[0]
            socket.heartbeat_ivl, socket.heartbeat_timeout = _PING_MS, _PING_TIMEOUT_MS
        socket.connect(address)
        return socket

    def socket(self, kind: int) -> Socket:
        socket = _context(self.key, os.getpid()).socket(kind)
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        if kind == zmq.ROUTER:
            socket.router_mandatory = True  # so that a peer's end is noticed
        return socket


def _key_pair(key: bytes, role: bytes) -> tuple[bytes, bytes]:
    secret = z85.encode(hashlib.sha256(key + role).digest())
    return zmq.curve_public(secret), secret


class _OneClient:
    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


@functools.cache
def _context(key: bytes | None, _pid: int) -> zmq.Context[Socket]:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    if key:
        from zmq.auth.thread import ThreadAuthenticator

        (guard := ThreadAuthenticator(context)).start()
        guard.configure_curve_callback("tune", _OneClient(_key_pair(key, b"client")[0]))
    return context


def has_message(socket: Socket) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN.value)


def watch(socket: Socket, events: int) -> Socket:
    """Returns a socket that gets these events. Call it before connecting."""
    return socket.get_monitor_socket(events, f"inproc://events-{os.urandom(8).hex()}")


class SharedSocket:
    """Any thread may send on it, while a thread of its own passes on what arrives."""

    def __init__(self, socket: Socket, on_frames: Callable[[list[bytes]], None]) -> None:
        self._socket, self._lock = socket, threading.Lock()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        threading.Thread(target=self._read, args=(socket.fileno(), on_frames), name="input", daemon=True).start()

    def send(self, *frames: bytes) -> bool:
        """Returns False if the peer has gone."""
        with self._lock:
            if self._socket.closed:
                return False
            try:
                self._socket.send_multipart(frames, zmq.NOBLOCK)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                    raise
                return False
            finally:
                if has_message(self._socket):  # ZMQ's descriptor signals only changes, and sending may use one up
                    self._rouse()
        return True

    def close(self, linger_ms: int = 0) -> None:
        with self._lock:
            if not self._socket.closed:
                self._socket.close(linger_ms)
                self._rouse()

    def _rouse(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"!")

    def _read(self, descriptor: int, on_frames: Callable[[list[bytes]], None]) -> None:
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        poller.register(self._woken, select.POLLIN)
        while True:
            with self._lock:
                if self._socket.closed:
                    break
                frames = self._socket.recv_multipart() if has_message(self._socket) else None
            if frames:
                on_frames(frames)
            elif self._woken in dict(poller.poll()):
                os.read(self._woken, 4096)
        os.close(self._woken)
        os.close(self._wake)
