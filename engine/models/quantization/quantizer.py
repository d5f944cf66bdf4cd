"""Quantizes a model's matrices as they load."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tune.engine.models.spec.quantization import Quantization
from tune.kernels.interface import Ops
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.rounding import rounded
from tune.kernels.quantized.weight import QuantizedWeight

# Finds the codes and scales of a whole matrix, given with its name, in a format that has groups.
Search = Callable[[str, Tensor, WeightFormat], QuantizedWeight]


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """Turns matrices of floats into the formats of `model.quantization`."""

    quantization: Quantization
    ops: Ops
    search: Search

    def __call__(self, name: str, matrix: Tensor, own: tuple[slice, slice]) -> QuantizedWeight:
        """Returns one rank's rows and columns of a matrix."""
        format = self.quantization.format_of(name)
        assert format
        if format.group_size:
            return self.search(name, matrix, format)[own]
        return rounded(matrix[own], format, self.ops.dtype, self.ops.device.place)
