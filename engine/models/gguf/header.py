"""Parses the header of one GGUF file: its metadata, and where each tensor lies. No size in it is trusted.

gguf.GGUFReader is not used. It loops over whatever count a header states, even past the file's end, and makes numpy
objects for each element of an array, which takes seconds for a vocabulary. It also needs the whole file, whereas a plan
has only the header.
"""

import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from tune.engine.errors import ConfigError
from tune.engine.models.gguf.file_names import MAGIC

Read = Callable[[int, int], bytes]  # takes an offset in the file and a count, and may return less at the file's end

# Several times what the largest real models need.
MOST_HEADER_BYTES = 64 << 20
MOST_TENSORS = 1 << 16
_MOST_KEYS = 1 << 14
_MOST_ELEMENTS = 1 << 22  # of all arrays together
_MOST_DIMENSIONS = 4

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_FIRST_READ_BYTES = 1 << 18
_LENGTH = struct.Struct("<Q")
_NUMBER_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


@dataclass(frozen=True, eq=False)
class Array:
    """An array in the metadata. It stays as bytes until it is needed, since most processes need no vocabulary."""

    count: int
    number_format: str | None = field(repr=False)  # or None for strings, each of which follows its length
    content: bytes = field(repr=False)

    def numbers(self) -> list[Any]:
        assert self.number_format
        return [number for (number,) in struct.iter_unpack(self.number_format, self.content)]

    def strings(self) -> list[str]:
        """Raises UnicodeDecodeError for one that is not UTF-8."""
        strings = []
        stop = 0
        for _ in range(self.count):
            start = stop + _LENGTH.size
            stop = start + _LENGTH.unpack_from(self.content, stop)[0]
            strings.append(self.content[start:stop].decode())
        return strings


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """A tensor's entry in a header."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    offset: int  # from the start of its file

    @property
    def size_bytes(self) -> int:
        return size_of(self.type, math.prod(self.shape))


@dataclass(frozen=True, kw_only=True)
class Header:
    """The header of one file. All its tensors lie inside that file, and apart."""

    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    size_bytes: int


def size_of(kind: GGMLQuantizationType, weights: int) -> int:
    """Returns the bytes that so many weights take, which must be whole blocks."""
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    return weights // block_size * block_bytes


def parse(read: Read, file_bytes: int, source: str) -> Header:
    """Reads the header of a file of so many bytes. `source` is what messages call the file."""
    return _Parser(read, file_bytes, source).header()


class _Parser:
    """A position in a header. It reads ahead in growing pieces, and checks each size before it acts on it."""

    def __init__(self, read: Read, file_bytes: int, source: str) -> None:
        self._read = read
        self._file_bytes = file_bytes
        self._source = source
        self._buffer = bytearray()
        self._position = 0
        self._elements_left = _MOST_ELEMENTS

    def header(self) -> Header:
        self._check_magic_and_version()
        num_tensors = self._count("tensors", MOST_TENSORS)
        metadata = {}
        for _ in range(self._count("keys", _MOST_KEYS)):
            key = self._string()
            if key in metadata:
                self._refuse(f"it has the key {key!r:.80} twice")
            metadata[key] = self._value(key)
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            self._refuse("its general.alignment is no power of two")
        tensors = [self._tensor(alignment) for _ in range(num_tensors)]
        data_start = -(-self._position // alignment) * alignment
        tensors = [replace(tensor, offset=data_start + tensor.offset) for tensor in tensors]
        self._check_places(tensors)
        return Header(metadata=metadata, tensors=tensors, size_bytes=self._position)

    def _check_magic_and_version(self) -> None:
        start = self._take(min(len(MAGIC), self._file_bytes))
        if start == b"vers":
            raise ConfigError(f"{self._source} is a Git LFS pointer, and not the GGUF itself; run `git lfs pull`")
        if start != MAGIC:
            raise ConfigError(f"{self._source} is not a GGUF file: it begins with {start!r}, and not with {MAGIC!r}")
        version = self._number("<I")
        if version not in _VERSIONS:
            kind = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
            raise ConfigError(f"{self._source} {kind}; supported: little-endian GGUF files of version 2 or 3")

    def _value(self, key: str) -> object:
        kind = self._number("<I")
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            return self._array(key)
        number = self._number(self._format_of(kind, key))
        # The shortest decimal that gives this float32 is what the original config had, such as 0.7.
        return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number

    def _array(self, key: str) -> Array:
        kind = self._number("<I")
        count = self._count(f"elements in {key!r:.80}", self._elements_left)
        self._elements_left -= count
        if kind != GGUFValueType.STRING:
            number_format = self._format_of(kind, key)
            return Array(count, number_format, self._take(count * struct.calcsize(number_format)))
        stop = self._position
        for _ in range(count):
            if stop + _LENGTH.size > len(self._buffer):
                self._read_up_to(stop + _LENGTH.size)
            stop += _LENGTH.size + _LENGTH.unpack_from(self._buffer, stop)[0]
        return Array(count, None, self._take(stop - self._position))

    def _format_of(self, kind: int, key: str) -> str:
        if kind not in _NUMBER_FORMATS:
            self._refuse(f"its {key!r:.80} has a value of type {kind}")
        return _NUMBER_FORMATS[kind]

    def _tensor(self, alignment: int) -> TensorInfo:
        name = self._string()
        tensor = f"the tensor {name!r:.80}"
        dimensions = self._number("<I")
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            self._refuse(f"{tensor} has {dimensions} dimensions")
        shape = tuple(reversed([self._number("<Q") for _ in range(dimensions)]))
        type_number = self._number("<I")
        offset = self._number("<Q")
        if type_number not in GGML_QUANT_SIZES:
            raise ConfigError(
                f"{tensor} in {self._source} has the unknown type {type_number}; use another type, such as Q4_K_M"
            )
        kind = GGMLQuantizationType(type_number)
        block_size, _ = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block_size:
            self._refuse(f"{tensor} has the shape {shape}, which is not made of {kind.name}'s blocks of {block_size}")
        if offset % alignment:
            self._refuse(f"{tensor} does not begin at a multiple of {alignment} bytes")
        return TensorInfo(name=name, type=kind, shape=shape, offset=offset)

    def _check_places(self, tensors: list[TensorInfo]) -> None:
        in_order = sorted(tensors, key=lambda tensor: tensor.offset)
        for tensor in in_order:
            if (stop := tensor.offset + tensor.size_bytes) > self._file_bytes:
                self._refuse_as_short(f"the tensor {tensor.name!r:.80}", stop)
        for first, second in itertools.pairwise(in_order):
            if first.offset + first.size_bytes > second.offset:
                self._refuse(f"the tensors {first.name!r:.80} and {second.name!r:.80} overlap")

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("<Q")
        if count > most:
            self._refuse(f"it claims {count:,} {what}, which is more than any model has")
        return count

    def _string(self) -> str:
        return self._take(self._number("<Q")).decode(errors="replace")

    def _number(self, number_format: str) -> Any:
        return struct.unpack(number_format, self._take(struct.calcsize(number_format)))[0]

    def _take(self, count: int) -> bytes:
        start = self._position
        self._position += count
        if self._position > len(self._buffer):
            self._read_up_to(self._position)
        return bytes(self._buffer[start : self._position])

    def _read_up_to(self, stop: int) -> None:
        if stop > self._file_bytes:
            self._refuse_as_short("its header", stop)
        if stop > MOST_HEADER_BYTES:
            self._refuse(f"its header claims more than {MOST_HEADER_BYTES >> 20} MiB")
        have = len(self._buffer)
        wanted = min(max(stop, 2 * have, _FIRST_READ_BYTES), self._file_bytes, MOST_HEADER_BYTES)
        self._buffer += self._read(have, wanted - have)
        if len(self._buffer) < stop:
            self._refuse("it ends inside its header")

    def _refuse_as_short(self, what: str, stop: int) -> NoReturn:
        raise ConfigError(
            f"{self._source} is truncated or damaged: it has {self._file_bytes:,} bytes, and {what} would end at "
            f"{stop:,}. Copy or download it again."
        )

    def _refuse(self, why: str) -> NoReturn:
        raise ConfigError(f"{self._source} is damaged: {why}. Copy or download it again.")
