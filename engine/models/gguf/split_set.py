"""The files of one GGUF model, seen as one. A model that is not split is a set of one part."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tune.engine.errors import ConfigError
from tune.engine.models.gguf import header
from tune.engine.models.gguf.header import Array, Header, TensorInfo
from tune.engine.models.spec.hf_config import HfConfig

Stamp = tuple[int, int, int]  # a file's inode, size and time of change


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True, kw_only=True)
class Part:
    """One file, with its header."""

    path: Path
    header: Header
    stamp: Stamp | None = None  # when the header was read; or None, if only the header has been downloaded

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                found = header.parse(lambda at, count: os.pread(file.fileno(), count, at), status.st_size, str(path))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from error
        return cls(path=path, header=found, stamp=stamp_of(status))

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        """Returns a copy of some bytes. The pages of a mapping would stay resident beside the packed weights."""
        content = np.empty(count, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                is_intact = file.readinto(content.data) == count and stamp_of(os.fstat(file.fileno())) == self.stamp
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from error
        if not is_intact:
            raise ConfigError(f"{self.path} changed while it was being read; try again once it is complete")
        return content


class SplitSet:
    """The metadata of the first part, and the tensors of all. It refuses parts that do not belong together."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.path = parts[0].path
        self.metadata = HfConfig(parts[0].header.metadata, source=str(self.path))
        self.tensors: dict[str, TensorInfo] = {}
        self._part_of: dict[str, Part] = {}
        for number, part in enumerate(parts):
            _check_place(part, number, len(parts))
            for tensor in part.header.tensors:
                if tensor.name in self.tensors:
                    self.metadata.refuse(f"it has the tensor {tensor.name!r:.80} twice")
                self.tensors[tensor.name] = tensor
                self._part_of[tensor.name] = part
        declared = self.metadata.size("split.tensors.count", len(self.tensors), least=0)
        if declared != len(self.tensors):
            self.metadata.refuse(f"its parts have {len(self.tensors)} tensors, and should have {declared}")

    @functools.cached_property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.metadata.get(key, default), str):
            self.metadata.refuse(f"its {key} must be a string")
        return value

    def array(self, key: str, *, of_strings: bool, count: int | None = None) -> Array:
        """Returns an array, which must be there, and have `count` elements if that is given."""
        value = self.metadata.get(key)
        if not isinstance(value, Array) or of_strings != (value.number_format is None):
            self.metadata.refuse(f"its {key} must be an array of {'strings' if of_strings else 'numbers'}")
        if count not in (None, value.count):
            self.metadata.refuse(f"its {key} has {value.count:,} elements, and should have {count:,}")
        return value

    def strings(self, key: str) -> list[str]:
        try:
            return self.array(key, of_strings=True).strings()
        except UnicodeDecodeError:
            self.metadata.refuse(f"its {key} has a string that is not UTF-8")

    def numbers(self, key: str, count: int) -> list[Any]:
        return self.array(key, of_strings=False, count=count).numbers()

    def is_downloaded(self, tensor: TensorInfo) -> bool:
        return self._part_of[tensor.name].stamp is not None

    def read(self, tensor: TensorInfo, start: int, count: int) -> NDArray[np.uint8]:
        """Returns the bytes of `count` weights, from the weight `start` on. Both are whole blocks."""
        offset = tensor.offset + header.size_of(tensor.type, start)
        return self._part_of[tensor.name].read(offset, header.size_of(tensor.type, count))


def _check_place(part: Part, number: int, count: int) -> None:
    own = HfConfig(part.header.metadata, source=str(part.path))
    own_number = own.size("split.no", 0, least=0)
    own_count = own.size("split.count", 1, least=0) or 1  # a file that was merged from parts says 0
    if (own_number, own_count) != (number, count):
        raise ConfigError(
            f"{part.path} is part {own_number + 1} of {own_count}, but its name makes it part {number + 1} of {count}. "
            "The parts of a split GGUF must keep their names, such as NAME-00001-of-00003.gguf."
        )
