"""Takes GGUF's quantized blocks apart into codes and scales. No value is changed or rounded.

Each function gets an array of bytes with one block in a row, and its docstring gives the block's fields in order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from tune.kernels.quantized.rows import QuantizedRows

Bytes = NDArray[np.uint8]

_E4M3_NAN = 0x7F


def unpack(kind: Type, content: Bytes, rows: int) -> QuantizedRows:
    """Returns so many whole rows, in the format that formats.py gives their type."""
    _, block_bytes = GGML_QUANT_SIZES[kind]
    unpacked = _UNPACKERS[kind](content.reshape(-1, block_bytes))
    return unpacked.map(lambda tensor: tensor.reshape(rows, -1))


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Gives each field of `bits` a byte. A `run` of bytes yields all its lowest fields, then the next higher ones."""
    packed = np.ascontiguousarray(packed)
    whole_run = np.dtype((np.void, run))  # moved as one element, since numpy is slow over short rows
    out = np.empty((packed.size // run, 8 // bits), whole_run)
    for index in range(8 // bits):
        out[:, index] = ((packed >> index * bits) & ((1 << bits) - 1)).view(whole_run).ravel()
    return out.view(np.uint8).reshape(len(packed), -1)


def _with_high_bits(low: Bytes, high: Bytes) -> Bytes:
    low |= high * np.uint8(16)
    return low


def _tensor(content: NDArray[Any], dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(content)).view(dtype)


def _half(blocks: Bytes, start: int) -> Tensor:
    return _tensor(blocks[:, start : start + 2].view(np.float16), torch.float16)


def _q8_0(blocks: Bytes) -> QuantizedRows:
    """A scale, and 32 signed bytes."""
    return QuantizedRows(codes=_tensor(blocks[:, 2:] ^ 0x80), scales=_half(blocks, 0))


def _q4_0(blocks: Bytes) -> QuantizedRows:
    """A scale, and 32 codes. IQ4_NL's blocks are the same."""
    return QuantizedRows(codes=_tensor(_fields(blocks[:, 2:], 4, 16)), scales=_half(blocks, 0))


def _q4_1(blocks: Bytes) -> QuantizedRows:
    """A scale, an offset, and 32 codes."""
    codes = _fields(blocks[:, 4:], 4, 16)
    return QuantizedRows(codes=_tensor(codes), scales=_half(blocks, 0), offsets=_half(blocks, 2))


def _five_bit_codes(packed: Bytes) -> Tensor:
    """32 fifth bits, and 32 low halves."""
    high = np.unpackbits(packed[:, :4].ravel(), bitorder="little").reshape(len(packed), -1)
    return _tensor(_with_high_bits(_fields(packed[:, 4:], 4, 16), high))


def _q5_0(blocks: Bytes) -> QuantizedRows:
    """A scale, and 32 codes."""
    return QuantizedRows(codes=_five_bit_codes(blocks[:, 2:]), scales=_half(blocks, 0))


def _q5_1(blocks: Bytes) -> QuantizedRows:
    """A scale, an offset, and 32 codes."""
    return QuantizedRows(codes=_five_bit_codes(blocks[:, 4:]), scales=_half(blocks, 0), offsets=_half(blocks, 2))


def _with_six_bit_scales(blocks: Bytes, codes: Bytes) -> QuantizedRows:
    """The block's scale, its offset negated, and 12 bytes for the 8 groups' scales and offsets.

    The first 8 of those bytes have 6 bits each for groups 0 to 3: their scales, then their offsets. Groups 4 to 7 have
    their high bits in what that leaves free, and their low halves in the last 4 bytes.
    """
    first = np.ascontiguousarray(blocks[:, 4:12])
    last = _with_high_bits(_fields(blocks[:, 12:16], 4, 4), first >> np.uint8(6))
    # [block, scales or offsets, first or last groups], with four groups in an element
    values = np.stack([(first & 0x3F).view(np.uint32), last.view(np.uint32)], axis=2)
    return QuantizedRows(
        codes=_tensor(codes),
        scales=_tensor(values[:, 0]),
        offsets=_tensor(values[:, 1]),
        block_scales=_half(blocks, 0),
        block_offsets=-_half(blocks, 2),
    )


def _q4_k(blocks: Bytes) -> QuantizedRows:
    """16 bytes of scales, and 256 codes."""
    return _with_six_bit_scales(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Bytes) -> QuantizedRows:
    """16 bytes of scales, 256 fifth bits, and 256 low halves."""
    codes = _with_high_bits(_fields(blocks[:, 48:], 4, 32), _fields(blocks[:, 16:48], 1, 32))
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: Bytes) -> QuantizedRows:
    """256 low halves, 256 high pairs of bits, 16 signed scales, and the block's scale."""
    codes = _with_high_bits(_fields(blocks[:, :128], 4, 64), _fields(blocks[:, 128:192], 2, 32))
    scales = _tensor(blocks[:, 192:208], torch.int8)
    return QuantizedRows(codes=_tensor(codes), scales=scales, block_scales=_half(blocks, 208))


def _iq4_xs(blocks: Bytes) -> QuantizedRows:
    """The block's scale, the high bits and the low halves of 8 scales that are stored plus 32, and 256 codes."""
    scales = _with_high_bits(_fields(blocks[:, 4:8], 4, 1), _fields(blocks[:, 2:4], 2, 1))
    codes = _tensor(_fields(blocks[:, 8:], 4, 16))
    return QuantizedRows(codes=codes, scales=_tensor(scales - np.uint8(32), torch.int8), block_scales=_half(blocks, 0))


def _mxfp4(blocks: Bytes) -> QuantizedRows:
    """A power of two, and 32 codes."""
    codes = _tensor(_fields(blocks[:, 1:], 4, 16))
    return QuantizedRows(codes=codes, scales=_tensor(blocks[:, 0], torch.float8_e8m0fnu))


def _nvfp4(blocks: Bytes) -> QuantizedRows:
    """4 unsigned FP8 scales, in which NaN stands for 0, and 64 codes."""
    scales = np.where(blocks[:, :4] == _E4M3_NAN, np.uint8(0), blocks[:, :4] & 0x7F)
    return QuantizedRows(codes=_tensor(_fields(blocks[:, 4:], 4, 8)), scales=_tensor(scales, torch.float8_e4m3fn))


_UNPACKERS: dict[Type, Callable[[Bytes], QuantizedRows]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _q4_0,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
    Type.NVFP4: _nvfp4,
}
