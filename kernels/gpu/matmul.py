"""The matmul for what cuBLAS does not offer: int8 weights, and results that do not depend on the batch."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUP_ROW_TILES = tl.constexpr(8)  # programs that run at once then share weights and rows in the L2 cache


@dataclass(frozen=True, kw_only=True)
class Tile:
    """The block sizes and launch settings of the matmul."""

    rows: int
    outputs: int
    input_bytes: int  # of a row of x
    warps: int
    stages: int


# Few rows are bound by reading weights, and narrow tiles spread that over the whole chip.
_TILES = (
    Tile(rows=16, outputs=32, input_bytes=512, warps=4, stages=4),
    Tile(rows=64, outputs=64, input_bytes=256, warps=4, stages=3),
    Tile(rows=128, outputs=128, input_bytes=128, warps=8, stages=3),
)
_INVARIANT_TILE = _TILES[1]  # for any number of rows
_FLOAT32_TILE = Tile(
    rows=32, outputs=64, input_bytes=128, warps=4, stages=3
)  # without the matrix units, larger ones run out of registers


def _tile(x: Tensor, is_invariant: bool) -> Tile:
    if x.dtype == torch.float32:
        return _FLOAT32_TILE
    if is_invariant:
        return _INVARIANT_TILE
    return next((tile for tile in _TILES if len(x) <= 2 * tile.rows), _TILES[-1])


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    programs_per_group = _GROUP_ROW_TILES * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    first_tile = tl.program_id(0) // programs_per_group * _GROUP_ROW_TILES
    index_in_group = tl.program_id(0) % programs_per_group
    height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - first_tile, _GROUP_ROW_TILES)
    row = ((first_tile + index_in_group % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    output = (index_in_group // height * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[None, :]
    column = tl.arange(0, TILE_INPUTS)

    # The weights must be the right operand. Widened on the left, they stay in registers, which Triton then
    # overwrites while Hopper's matrix instruction may still be reading them.
    acc = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    x_ptrs = x + row * INPUTS + column[None, :]
    weight_ptrs = weight + output * INPUTS + column[:, None]
    for start in range(0, INPUTS, TILE_INPUTS):
        inside = column < INPUTS - start
        values = tl.load(x_ptrs + start, (row < rows) & inside[None, :], 0.0)
        weights = tl.load(weight_ptrs + start, (output < OUTPUTS) & inside[:, None], 0)
        acc = tl.dot(values, weights.to(values.dtype), acc, input_precision="ieee")
    if scales is not None:
        acc *= tl.load(scales + output, output < OUTPUTS, 0.0)
    if bias is not None:
        acc += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + output, acc, (row < rows) & (output < OUTPUTS))


def matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype, is_invariant: bool
) -> Tensor:
    """Returns x Wᵀ times the scales plus the bias. If `is_invariant`, any number of rows runs the same machine code."""
    tile = _tile(x, is_invariant)
    outputs, inputs = weight.shape
    out = x.new_empty((len(x), outputs), dtype=dtype)
    _matmul[(triton.cdiv(len(x), tile.rows) * triton.cdiv(outputs, tile.outputs),)](
        x,
        weight,
        scales,
        bias,
        out,
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.input_bytes // x.itemsize,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
