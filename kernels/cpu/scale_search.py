"""Quantizes a matrix to a K-quant with the search in src/scale_search.h. Every processor finds the same codes."""

import torch
from torch import Tensor
from torch.nn import functional

from tune.kernels.cpu import _native
from tune.kernels.quantized.format import BLOCK_SIZE, Q4_K, Q5_K, Q6_K, WeightFormat
from tune.kernels.quantized.rows import QuantizedRows, layout_of
from tune.kernels.quantized.weight import QuantizedWeight


class ScaleSearch:
    """The search, with threads of its own."""

    def __init__(self, threads: int, level: str | None = None) -> None:
        self._processor = _native.Device(level or _native.runnable_levels()[0], threads)

    def quantized(self, matrix: Tensor, format: WeightFormat) -> QuantizedWeight:
        """Returns the matrix in a format. Rows are searched as they are read."""
        if format not in (Q4_K, Q5_K, Q6_K):
            raise ValueError(f"the search cannot make {format.name}")
        outputs, inputs = matrix.shape
        padding = -inputs % BLOCK_SIZE

        def read(start: int, stop: int) -> QuantizedRows:
            weights = functional.pad(matrix[start:stop].to("cpu", torch.float32), (0, padding)).contiguous()
            layout = layout_of(format, *weights.shape)
            rows = QuantizedRows(**{name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in layout.items()})
            results = (rows.codes, rows.scales, rows.offsets, rows.block_scales, rows.block_offsets)
            addresses = (0 if tensor is None else tensor.data_ptr() for tensor in results)
            program = _native.Program(self._processor)
            program.scale_search(weights.data_ptr(), weights.shape[1], format.bits, *addresses)
            program.run(len(weights))
            return rows

        return QuantizedWeight(format=format, outputs=outputs, inputs=inputs + padding, read=read)[:, :inputs]
