"""Writes JSON piece by piece, so that a large response is never in memory whole and never holds the event loop."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

PIECE_BYTES = 64 << 10


class _HasIterator(Exception):
    """Stops the encoder at a value that must be written piece by piece."""


def _refuse(value: object) -> None:
    if isinstance(value, Iterator):
        raise _HasIterator
    raise TypeError(f"{type(value).__name__} is not JSON")


_encode = msgspec.json.Encoder(enc_hook=_refuse).encode


def json_parts(value: Any) -> Iterator[bytes]:
    """Yields the JSON of `value`. An iterator inside it stands for an array, and is read only as that is written."""
    try:
        whole = _encode(value)
    except _HasIterator:
        return _object_parts(value) if isinstance(value, dict) else _array_parts(value)
    return iter([whole])


def pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Joins parts into pieces of at least PIECE_BYTES. The last is shorter, and may be empty."""
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _object_parts(value: dict[str, Any]) -> Iterator[bytes]:
    before = b"{"
    for key, each in value.items():
        yield before + _encode(key) + b":"
        yield from json_parts(each)
        before = b","
    yield b"}"


def _array_parts(values: Iterable[Any]) -> Iterator[bytes]:
    yield b"["
    before = b""
    for each in values:
        try:
            yield before + _encode(each)
        except _HasIterator:
            yield before
            yield from json_parts(each)
        before = b","
    yield b"]"
