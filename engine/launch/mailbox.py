"""A core's socket, with one thread that decodes what arrives and one that encodes what leaves."""

import contextlib
import queue
import sys
import threading
import time

import msgspec

from tune.engine.protocol import CoreRequest, NewRequest, SetLimits, TakeTimings
from tune.engine.runtime.wire import SharedSocket, Socket

CoreMessage = CoreRequest | SetLimits | TakeTimings
# A message with its sender. None in place of the message says that this peer has gone.
Delivery = tuple[bytes, CoreMessage | None]


class Mailbox:
    """The queues between a core's step loop and its socket, so that the loop neither encodes nor decodes."""

    def __init__(self) -> None:
        self._inbox = queue.SimpleQueue[Delivery | None]()  # None only ends a wait
        self._outbox = queue.SimpleQueue[tuple[bytes, object]]()
        self._decode = msgspec.msgpack.Decoder(CoreMessage).decode
        self._num_dropped = 0

    def open(self, socket: Socket) -> None:
        """Starts the two threads on a listening socket."""
        shared = SharedSocket(socket, self._receive)
        threading.Thread(target=self._send_forever, args=(shared,), name="output", daemon=True).start()

    def wake(self) -> None:
        """Ends the current or the next wait. Any thread may call it."""
        self._inbox.put(None)

    def take(self, wait_s: float = 0.0) -> list[Delivery]:
        """Returns all that has arrived. If nothing has, it waits up to `wait_s`."""
        arrived = []
        if wait_s:
            with contextlib.suppress(queue.Empty):
                arrived.append(self._inbox.get(timeout=wait_s))
        arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [delivery for delivery in arrived if delivery]

    def send(self, peer: bytes, message: object) -> None:
        self._outbox.put((peer, message))

    def _receive(self, frames: list[bytes]) -> None:
        try:
            peer, payload = frames
            message = self._decode(payload)
            if isinstance(message, NewRequest) and message.arrived_at is not None:
                message.arrived_at += time.perf_counter()  # here, since it may wait a whole step for the core
            self._inbox.put((peer, message))
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self._num_dropped += 1
            if self._num_dropped.bit_count() == 1:  # only at powers of two, so that a flood cannot fill the log
                print(f"Dropped malformed message {self._num_dropped}: {error!s:.200}", file=sys.stderr, flush=True)

    def _send_forever(self, socket: SharedSocket) -> None:
        encode = msgspec.msgpack.Encoder().encode
        while True:
            peer, message = self._outbox.get()
            if not socket.send(peer, encode(message)):
                self._inbox.put((peer, None))
