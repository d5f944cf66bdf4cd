"""A quantized matrix in the terms of its file, once its packing is undone; and the weight that holds it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tune.engine.models.quantization.methods.scheme import Scheme
from tune.kernels.quantized.rows import SCALE_DTYPES, QuantizedRows
from tune.kernels.quantized.weight import QuantizedWeight

_SCALE_TYPES = {dtype: name for name, dtype in SCALE_DTYPES.items()}


@dataclass(frozen=True, kw_only=True)
class StoredMatrix:
    """Codes that are read on demand, with their scales. Integers are unsigned, so a symmetric zero is in the middle."""

    scheme: Scheme
    outputs: int
    inputs: int
    codes: Callable[[int, int], Tensor]  # returns uint8 [rows, inputs], from one row to before another
    scales: Tensor  # [blocks of rows, groups]
    zero_points: Tensor | None = None  # uint8, as the scales
    row_scales: Tensor | None = None  # float32 [outputs]
    group_of: Tensor | None = None  # each input's group, with act-order

    def weight(self) -> QuantizedWeight:
        """Returns it in its scheme's format, with the scales' own type."""
        scheme = replace(self.scheme, scale_type=_SCALE_TYPES[self.scales.dtype], is_symmetric=self.zero_points is None)
        format = scheme.format
        # Where symmetric codes get more bits, they move to the middle of the wider range.
        shift = format.zero_point and format.zero_point - (1 << (scheme.bits - 1))
        groups: slice | Tensor = slice(None)  # the stored group for each of the format's
        if self.group_of is None and format.group_size not in (0, scheme.group_size):
            groups = torch.arange(0, self.inputs, format.group_size) // (scheme.group_size or self.inputs)

        def read(start: int, stop: int) -> QuantizedRows:
            codes = self.codes(start, stop) + shift if shift else self.codes(start, stop)
            blocks = slice(start, stop) if scheme.block_rows == 1 else torch.arange(start, stop) // scheme.block_rows
            if not format.group_size:
                return QuantizedRows(codes=codes, row_scales=self.scales[blocks, 0].float())
            return QuantizedRows(
                codes=codes,
                scales=self.scales[blocks][:, groups],
                zero_points=None if self.zero_points is None else self.zero_points[blocks][:, groups],
                row_scales=None if self.row_scales is None else self.row_scales[start:stop],
            )

        weight = QuantizedWeight(format=format, outputs=self.outputs, inputs=self.inputs, read=read)
        return weight if self.group_of is None else weight.regrouped(self.group_of)
