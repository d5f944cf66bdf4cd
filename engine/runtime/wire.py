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

_MAX_FRAME_BYTES = 256 << 20  # a peer on another machine that announces a larger frame is cut off
_MAX_SOCKETS = 8192  # ZMQ's default of 1023 is too few for a socket to each of 1024 replicas
# TCP alone does not notice a peer whose machine has vanished.
_PING_MS = 5_000
_PING_TIMEOUT_MS = 30_000


def key_of(secret: str) -> bytes:
    """Derives a cluster's key from its secret. It is slow on purpose: a recorded handshake lets anyone test guesses."""
    return hashlib.scrypt(os.fsencode(secret), salt=b"tune cluster", n=1 << 14, r=8, p=1, dklen=32)


class Wire(Struct, frozen=True):
    """The transport by which a process reaches the others of its deployment. It makes, binds and connects sockets."""

    folder: str  # of the Unix sockets; only its owner can enter it
    host: str | None = None  # with several machines: this one's address
    key: bytes | None = None  # with several machines: the key that they share

    def local_address(self, name: str) -> str:
        return f"ipc://{self.folder}/{name}"

    def remove(self, name: str) -> None:
        """Deletes the sockets and subfolders whose names begin with `name`."""
        for path in Path(self.folder).glob(f"{name}*"):
            with contextlib.suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def listen(self, socket: Socket, name: str, port: int = 0) -> str:
        """Binds to `name` in the folder, or with several machines to `port` (0 is any). Returns the address."""
        if self.key:
            socket.curve_server = True
            _, socket.curve_secretkey = _key_pair(self.key, b"server")
            socket.zap_domain = b"tune"
            socket.maxmsgsize = _MAX_FRAME_BYTES
            socket.bind(f"tcp://{self.host}:{port or '*'}")
        else:
            socket.bind(self.local_address(name))
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def connect(self, socket: Socket, address: str) -> Socket:
        if address.startswith("tcp:"):
            assert self.key
            socket.curve_publickey, socket.curve_secretkey = _key_pair(self.key, b"client")
            socket.curve_serverkey, _ = _key_pair(self.key, b"server")
            socket.heartbeat_ivl = _PING_MS
            socket.heartbeat_timeout = _PING_TIMEOUT_MS
        socket.connect(address)
        return socket

    def socket(self, kind: int) -> Socket:
        socket = _context(self.key, os.getpid()).socket(kind)
        socket.sndhwm = socket.rcvhwm = 0  # no limit, since a full queue would drop messages
        socket.linger = 0
        if kind == zmq.ROUTER:
            socket.router_mandatory = True  # so that sending to a peer that has gone fails
        return socket


def _key_pair(key: bytes, role: bytes) -> tuple[bytes, bytes]:
    """Returns the public and the secret CURVE key that all servers, or all clients, of a cluster share."""
    secret = z85.encode(hashlib.sha256(key + role).digest())
    return zmq.curve_public(secret), secret


class _ClientKeyCheck:
    """A credentials provider for ZMQ's authenticator, which admits only the cluster's own client key."""

    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


@functools.cache
def _context(key: bytes | None, _pid: int) -> zmq.Context[Socket]:
    """Returns this process's context for that key. A forked process cannot use its parent's, hence the pid."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    if key:
        from zmq.auth.thread import ThreadAuthenticator

        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        client_key, _ = _key_pair(key, b"client")
        authenticator.configure_curve_callback("tune", _ClientKeyCheck(client_key))
    return context


def has_message(socket: Socket) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN.value)


def watch(socket: Socket, events: int) -> Socket:
    """Returns a monitor socket, which receives these events of `socket`. Call it before connecting."""
    return socket.get_monitor_socket(events, f"inproc://events-{os.urandom(8).hex()}")


class SharedSocket:
    """A thread-safe socket. Any thread may send on it, and a thread of its own passes what arrives to `on_frames`."""

    def __init__(self, socket: Socket, on_frames: Callable[[list[bytes]], None]) -> None:
        self._socket = socket
        self._lock = threading.Lock()
        self._wake_read_fd, self._wake_write_fd = os.pipe()
        os.set_blocking(self._wake_write_fd, False)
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
                if has_message(self._socket):  # ZMQ's descriptor is edge-triggered, and sending may use the edge up
                    self._wake_reader()
        return True

    def close(self, linger_ms: int = 0) -> None:
        with self._lock:
            if not self._socket.closed:
                self._socket.disable_monitor()  # ZMQ's thread would block for good on an event that has no reader
                self._socket.close(linger_ms)
                self._wake_reader()

    def _wake_reader(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes it just as well
            os.write(self._wake_write_fd, b"!")

    def _read(self, socket_fd: int, on_frames: Callable[[list[bytes]], None]) -> None:
        poller = select.poll()
        poller.register(socket_fd, select.POLLIN)
        poller.register(self._wake_read_fd, select.POLLIN)
        while True:
            with self._lock:
                if self._socket.closed:
                    break
                frames = self._socket.recv_multipart() if has_message(self._socket) else None
            if frames:
                on_frames(frames)
                continue
            readable = dict(poller.poll())
            if self._wake_read_fd in readable:
                os.read(self._wake_read_fd, 4096)
        os.close(self._wake_read_fd)
        os.close(self._wake_write_fd)
