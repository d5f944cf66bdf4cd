"""Rounding to 8 bits with one scale for each row: of weights at load, of activations, and of keys and values."""

import torch
from torch import Tensor

from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.rows import QuantizedRows
from tune.kernels.quantized.weight import QuantizedWeight

INT8_MAX = 127
FP8_MAX = 448


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes float32 along its last dimension. Returns int8 from -127 to 127, and the scales."""
    scale = _scale(x, INT8_MAX)
    return (x / scale).round_().to(torch.int8), scale


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes float32 along its last dimension. Returns e4m3 numbers, and the scales."""
    scale = _scale(x, FP8_MAX)
    return (x / scale).to(torch.float8_e4m3fn), scale


def rounded(weight: Tensor, format: WeightFormat, dtype: torch.dtype, place: torch.device) -> QuantizedWeight:
    """Returns a matrix in the format INT8 or FP8. As rows are read, they go to `place` and `dtype`, and are rounded."""

    def read(start: int, stop: int) -> QuantizedRows:
        values = weight[start:stop].to(place).to(dtype).float().contiguous()
        codes, scale = to_fp8(values) if format.is_fp8 else to_int8(values)
        return QuantizedRows(codes=codes.view(torch.uint8).add_(format.zero_point), row_scales=scale[:, 0])

    return QuantizedWeight(format=format, outputs=len(weight), inputs=weight.shape[1], read=read)


def _scale(x: Tensor, top: int) -> Tensor:
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / top
