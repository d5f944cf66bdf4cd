"""A queue in shared memory, which one process writes and several read.

A message is written once. Each reader gets a ticket for it over its socket, which also wakes it and orders the memory.
A message that finds no room, like one for another machine, travels in place of the ticket.
"""

import struct
from collections.abc import Iterable

from tune.kernels import host

_SLOTS, _SLOT_BYTES = 32, 256 << 10
_TICKET = struct.Struct("<cqq")  # the mark, the message's number, and its length
_MARK = b"\xc1"  # begins no msgpack message
_LINE = 16  # words between the readers' counters, so that they share no cache line


def _size_bytes(readers: int) -> int:
    return _SLOTS * _SLOT_BYTES + 8 * _LINE * readers


class _Queue:
    def __init__(self, path: str) -> None:
        self._memory = memoryview(host.map_shared_memory(path))
        self._read = self._memory[_SLOTS * _SLOT_BYTES :].cast("q")[::_LINE]  # each reader's latest number

    def _slot(self, number: int, length: int) -> memoryview:
        return self._memory[number % _SLOTS * _SLOT_BYTES :][:length]


class Writer(_Queue):
    def __init__(self, readers: int, folder: str) -> None:
        self._file, self.path = host.create_shared_memory(_size_bytes(readers), folder)
        super().__init__(self.path)
        self._number, self._awaited = 0, [list[int]() for _ in range(_SLOTS)]  # the readers of each slot's message

    def put(self, message: bytes, readers: Iterable[int]) -> bytes:
        """Returns what to send each of the readers."""
        number = self._number + 1
        if len(message) > _SLOT_BYTES or any(
            self._read[each] < number - _SLOTS for each in self._awaited[number % _SLOTS]
        ):
            return message
        self._slot(number, len(message))[:] = message
        self._number, self._awaited[number % _SLOTS] = number, list(readers)
        return _TICKET.pack(_MARK, number, len(message))


class Reader(_Queue):
    def __init__(self, path: str, index: int) -> None:
        super().__init__(path)
        self._index = index

    def take(self, sent: bytes) -> bytes:
        if not sent.startswith(_MARK):
            return sent
        _, number, length = _TICKET.unpack(sent)
        message = bytes(self._slot(number, length))
        self._read[self._index] = number
        return message
