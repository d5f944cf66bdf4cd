"""Reads a weight from a GGUF as the original model had it."""

import math
from dataclasses import replace

import gguf
import numpy as np
import torch
from torch import Tensor

from tune.engine.models.gguf import blocks
from tune.engine.models.gguf.formats import FLOATS, FORMATS
from tune.engine.models.gguf.header import TensorInfo
from tune.engine.models.gguf.layout import Location
from tune.engine.models.gguf.split_set import SplitSet
from tune.kernels.quantized.format import FP4_LEVELS
from tune.kernels.quantized.rows import QuantizedRows
from tune.kernels.quantized.weight import QuantizedWeight, Weight

_DEQUANTIZED_AT_ONCE = 1 << 20  # weights; gguf's dequantizer makes several float32 copies of them


def open_weight(file: SplitSet, location: Location, dequantized_dtype: str) -> Weight:
    """A quantized matrix is read later, a few rows at a time. A type without a format becomes `dequantized_dtype`."""
    kind = location.tensor.type
    if kind in FORMATS:
        return _quantized(file, location)
    if kind not in FLOATS:
        return _dequantized(file, location, getattr(torch, dequantized_dtype))
    tensor = _floats(_read_rows(file, location, 0, location.shape[0]), location.tensor).view(location.shape)
    return tensor.float() - location.gain_offset if location.gain_offset else tensor


def _floats(content: blocks.Bytes, tensor: TensorInfo) -> Tensor:
    return torch.from_numpy(content).view(getattr(torch, FLOATS[tensor.type]))


def _read_rows(file: SplitSet, location: Location, start: int, stop: int) -> blocks.Bytes:
    """Returns the bytes of some of the original's rows."""
    inputs = math.prod(location.shape[1:])
    head_size = location.interleaved_head_size
    if not head_size:
        return file.read(location.tensor, (location.first_row + start) * inputs, (stop - start) * inputs)
    # Whole heads are read. The original has each one's even rows, and then its odd rows.
    first = start - start % head_size
    heads = math.ceil((stop - first) / head_size)
    content = file.read(location.tensor, (location.first_row + first) * inputs, heads * head_size * inputs)
    rows = content.reshape(heads, head_size // 2, 2, -1).swapaxes(1, 2).reshape(heads * head_size, -1)
    return rows[start - first : stop - first].ravel()


def _quantized(file: SplitSet, location: Location) -> QuantizedWeight:
    outputs, inputs = location.shape
    format = FORMATS[location.tensor.type]
    scale = 1.0
    if location.scale:
        scales, index = location.scale
        scale = float(_floats(file.read(scales, index, 1), scales))

    def read(start: int, stop: int) -> QuantizedRows:
        rows = blocks.unpack(location.tensor.type, _read_rows(file, location, start, stop), stop - start)
        if format.table != FP4_LEVELS:
            return rows
        return replace(rows, row_scales=torch.full((stop - start,), scale / 2))  # the levels are doubled

    return QuantizedWeight(format=format, outputs=outputs, inputs=inputs, read=read)


def _dequantized(file: SplitSet, location: Location, dtype: torch.dtype) -> Tensor:
    outputs, inputs = location.shape
    matrix = torch.empty(outputs, inputs, dtype=dtype)
    step = max(_DEQUANTIZED_AT_ONCE // inputs, 1)
    for start in range(0, outputs, step):
        stop = min(start + step, outputs)
        with np.errstate(all="ignore"):  # NaN is refused later, by the weight's name
            values = gguf.dequantize(_read_rows(file, location, start, stop), location.tensor.type)
        matrix[start:stop] = torch.from_numpy(values).view(-1, inputs)
    return matrix
