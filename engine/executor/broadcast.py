"""A ring buffer in shared memory, through which a core sends one message to all its workers.

A message is written once. Each reader gets a small ticket for it over its socket, which wakes the reader and also makes
the write visible to it. A message that finds no room in the ring is sent over the socket in place of the ticket.
"""

import struct
from collections.abc import Iterable

from tune.kernels import host

_NUM_SLOTS = 32
_SLOT_BYTES = 256 << 10
_RING_BYTES = _NUM_SLOTS * _SLOT_BYTES
_TICKET = struct.Struct("<cqq")  # the mark, the message's number, and its length
_TICKET_MARK = b"\xc1"  # no msgpack message begins with it
_COUNTER_STRIDE = 16  # 64-bit words between two readers' counters, so that they share no cache line


class _Ring:
    """The shared memory: the slots, and after them the number of the last message that each reader has taken."""

    def __init__(self, path: str) -> None:
        self._memory = memoryview(host.map_shared_memory(path))
        self._last_taken = self._memory[_RING_BYTES:].cast("q")[::_COUNTER_STRIDE]

    def _slot(self, number: int, length: int) -> memoryview:
        start = number % _NUM_SLOTS * _SLOT_BYTES
        return self._memory[start : start + length]


class Writer(_Ring):
    """The core's end of the ring. Readers open it by its `path`."""

    def __init__(self, readers: int, folder: str) -> None:
        self._file, self.path = host.create_shared_memory(_RING_BYTES + 8 * _COUNTER_STRIDE * readers, folder)
        super().__init__(self.path)
        self._last_written = 0
        self._readers_of_slot = [list[int]() for _ in range(_NUM_SLOTS)]

    def put(self, message: bytes, readers: Iterable[int]) -> bytes:
        """Returns what to send each of the readers: a ticket, or the message itself."""
        number = self._last_written + 1
        slot = number % _NUM_SLOTS
        is_unread = any(self._last_taken[reader] < number - _NUM_SLOTS for reader in self._readers_of_slot[slot])
        if is_unread or len(message) > _SLOT_BYTES:
            return message
        self._slot(number, len(message))[:] = message
        self._last_written = number
        self._readers_of_slot[slot] = list(readers)
        return _TICKET.pack(_TICKET_MARK, number, len(message))


class Reader(_Ring):
    """A worker's end of the ring."""

    def __init__(self, path: str, index: int) -> None:
        super().__init__(path)
        self._index = index

    def take(self, sent: bytes) -> bytes:
        """Returns the message, given what came over the socket."""
        if not sent.startswith(_TICKET_MARK):
            return sent
        _, number, length = _TICKET.unpack(sent)
        message = bytes(self._slot(number, length))
        self._last_taken[self._index] = number
        return message
