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
    order = _original_order(location) if location.interleaved_head_size else None
    if kind in FORMATS:
        weight = _quantized(file, location)
        return weight if order is None else weight.take_rows(order)
    if kind in FLOATS:
        count = math.prod(location.shape)
        start = location.first_row * count // location.shape[0]
        tensor = _floats(file, location.tensor, start, count).view(location.shape)
    else:
        tensor = _dequantized(file, location, getattr(torch, dequantized_dtype))
    if location.gain_offset:
        tensor = tensor.float() - location.gain_offset
    return tensor if order is None else tensor[order]


def _original_order(location: Location) -> Tensor:
    """Returns the stored row for each of the original's: in each head, the even ones and then the odd ones."""
    return torch.arange(location.shape[0]).view(-1, location.interleaved_head_size // 2, 2).mT.flatten()


def _floats(file: SplitSet, tensor: TensorInfo, start: int, count: int) -> Tensor:
    return torch.from_numpy(file.read(tensor, start, count)).view(getattr(torch, FLOATS[tensor.type]))


def _read_rows(file: SplitSet, location: Location, start: int, stop: int) -> blocks.Bytes:
    _, inputs = location.shape
    return file.read(location.tensor, (location.first_row + start) * inputs, (stop - start) * inputs)


def _quantized(file: SplitSet, location: Location) -> QuantizedWeight:
    outputs, inputs = location.shape
    format = FORMATS[location.tensor.type]
    scale = float(_floats(file, *location.scale, count=1)) if location.scale else 1.0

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
