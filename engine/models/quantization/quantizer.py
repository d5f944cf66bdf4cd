"""Quantizes a model's matrices as they load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from tune.engine.models.quantization.disk_cache import DiskCache
from tune.engine.models.spec.quantization import Quantization
from tune.kernels.interface import Ops
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.rounding import rounded
from tune.kernels.quantized.weight import QuantizedWeight


class PendingMatrix(NamedTuple):
    """A matrix of floats that is read only if it is needed."""

    name: str
    shape: tuple[int, int]
    take: Callable[[], Tensor]


class Quantizer(Protocol):
    """Turns matrices of floats into the formats of `model.quantization`."""

    def __call__(self, matrix: PendingMatrix, own: tuple[slice, slice]) -> QuantizedWeight:
        """Returns one rank's rows and columns of a matrix."""


@dataclass(frozen=True)
class RoundingQuantizer:
    """Rounds to 8 bits with a scale for each row, which is as quick as reading."""

    format: WeightFormat
    ops: Ops

    def __call__(self, matrix: PendingMatrix, own: tuple[slice, slice]) -> QuantizedWeight:
        return rounded(matrix.take()[own], self.format, self.ops.dtype, self.ops.device.place)


@dataclass(frozen=True, kw_only=True)
class SearchingQuantizer:
    """Searches for each group's scales. That is slow, so the result is kept on disk.

    A matrix is quantized whole and then cut, so the weights are the same for any number of ranks.
    """

    quantization: Quantization
    search: Callable[[Tensor, WeightFormat], QuantizedWeight]
    disk_cache: DiskCache | None

    def __call__(self, matrix: PendingMatrix, own: tuple[slice, slice]) -> QuantizedWeight:
        format = self.quantization.format_of(matrix.name)
        assert format
        if not self.disk_cache:
            return self.search(matrix.take(), format)[own]
        found = self.disk_cache.load(matrix.name, format)
        if found is None or found.shape != matrix.shape:
            found = self.disk_cache.save(matrix.name, self.search(matrix.take(), format))
        return found[own]
