"""How a matrix lies in a GPU's memory.

Floats and 8-bit codes are a plain [outputs, width] matrix. All that is narrower, and all that belongs to a group, is
packed into 32-bit words, because Triton prefetches no smaller load. Words lie in *panels* of 32 outputs, so a program
that works on those outputs reads one unbroken stream.

A row is multiplied a *chunk* at a time: a group, or a part of a large group. Each word of a chunk holds pairs of codes,
one in each half, so that one shift and one mask yield two 16-bit floats. With W words to a chunk, word w has the pairs
w, w + W, w + 2W and so on.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from torch import Tensor

from tune.kernels.quantized.format import FP4_LEVELS, ScaleType, WeightFormat
from tune.kernels.quantized.rows import SCALE_DTYPES

PANEL_OUTPUTS = 32
_LARGEST_CHUNK = 64  # a chunk for each warp must fit in shared memory, several steps ahead
_SIGNED_BYTE_BIAS = 128

CodeKind = Literal["float", "integer", "fp8", "fp4", "table"]


class Planes(NamedTuple):
    """The tensors of a packed matrix, as one argument of a kernel. What its format lacks is None."""

    # [outputs, width] floats, or int8: FP8's bits, or an integer code less 128.
    # Of narrower codes the low 4 bits, as [panel, chunk, output, word].
    codes: Tensor
    high_bits: Tensor | None = None  # the rest of a code of 5 or 6 bits, as the low bits
    # These five are [panel, word, output]. A word has the values of as many consecutive groups or blocks as fit.
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    offsets: Tensor | None = None
    block_scales: Tensor | None = None
    block_offsets: Tensor | None = None
    row_scales: Tensor | None = None  # float32 [outputs]
    counting: Tensor | None = None  # with groups: int32 from 0 to 31; dequantize.py says why


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The constants that a kernel is compiled with, for one packed matrix.

    They are all fields and none is a property, since Triton's cache of compiled kernels is keyed by its repr.
    """

    outputs: int
    stored_outputs: int  # in whole panels
    width: int  # codes in a row
    kind: CodeKind = "float"
    is_packed: bool = False  # whether codes are narrower than a byte
    high_bits: int = 0
    zero_point: int = 0  # of the codes as they are stored; a group's own is added to it
    low_levels: int = 0  # the first and the last eight levels of a table, as the bytes of an int64
    high_levels: int = 0
    group_size: int = 0
    chunk_size: int = _LARGEST_CHUNK
    scale_type: ScaleType = "float32"
    scale_bits: int = 32

    @classmethod
    def of(cls, format: WeightFormat | None, outputs: int, width: int) -> Self:
        """A format of None stands for floats."""
        stored_outputs = outputs + -outputs % PANEL_OUTPUTS
        if format is None:
            return cls(outputs=outputs, stored_outputs=stored_outputs, width=width)
        kind = _kind_of(format)
        chunk_size = min(format.group_size or _LARGEST_CHUNK, _LARGEST_CHUNK)
        is_signed_byte = kind == "integer" and format.bits == 8
        table = bytes(level & 0xFF for level in format.table)
        return cls(
            outputs=outputs,
            stored_outputs=stored_outputs,
            width=width,
            kind=kind,
            is_packed=format.bits < 8,
            high_bits=max(format.bits - 4, 32 // chunk_size) if format.bits in (5, 6) else 0,  # a word at least
            zero_point=format.zero_point - (_SIGNED_BYTE_BIAS if is_signed_byte else 0),
            low_levels=int.from_bytes(table[:8], "little", signed=True),
            high_levels=int.from_bytes(table[8:], "little", signed=True),
            group_size=format.group_size,
            chunk_size=chunk_size,
            scale_type=format.scale_type,
            scale_bits=6 if format.scale_type == "uint6" else 8 * SCALE_DTYPES[format.scale_type].itemsize,
        )


@dataclass(frozen=True, kw_only=True)
class Packed:
    """A matrix of one format on the device; or those of several experts, `layout.stored_outputs` apart."""

    layout: Layout
    planes: Planes
    columns: Tensor | None = None  # int32 [matrices, width], as those of a QuantizedWeight

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.planes, self.columns) if tensor is not None)


def _kind_of(format: WeightFormat) -> CodeKind:
    if format.table:
        return "fp4" if format.table == FP4_LEVELS else "table"
    return "fp8" if format.is_fp8 else "integer"
