"""The matmul for what cuBLAS does not offer: int8 weights, and results that do not depend on the batch."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROW_TILES_TOGETHER = tl.constexpr(8)  # programs that run at once then share weights and rows in the L2 cache


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    input_bytes: int  # of a row of x
    warps: int
    stages: int


# Few rows are bound by reading weights, and narrow tiles spread that over the whole chip.
_TILES = (Tile(16, 32, 512, 4, 4), Tile(64, 64, 256, 4, 3), Tile(128, 128, 128, 8, 3))
_ONE_TILE = _TILES[1]
_FLOAT32_TILE = Tile(32, 64, 128, 4, 3)  # without the matrix units, larger ones run out of registers


def _tile(x: Tensor, is_invariant: bool) -> Tile:
    if x.dtype == torch.float32:
        return _FLOAT32_TILE
    return _ONE_TILE if is_invariant else next((tile for tile in _TILES if len(x) <= 2 * tile.rows), _TILES[-1])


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
    per_band = _ROW_TILES_TOGETHER * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    first_tile, place = tl.program_id(0) // per_band * _ROW_TILES_TOGETHER, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - first_tile, _ROW_TILES_TOGETHER)
    row = ((first_tile + place % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    output = (place // height * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[None, :]
    column = tl.arange(0, TILE_INPUTS)

    # The weights must be the right operand. Widened on the left, they stay in registers, which Triton then
    # overwrites while Hopper's matrix instruction may still be reading them.
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    x_at, weights_at = x + row * INPUTS + column[None, :], weight + output * INPUTS + column[:, None]
    for start in range(0, INPUTS, TILE_INPUTS):
        inside = column < INPUTS - start
        values = tl.load(x_at + start, (row < rows) & inside[None, :], 0.0)
        weights = tl.load(weights_at + start, (output < OUTPUTS) & inside[:, None], 0)
        total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + output, output < OUTPUTS, 0.0)
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + output, total, (row < rows) & (output < OUTPUTS))


def matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype, is_invariant: bool
) -> Tensor:
    """Returns x Wᵀ times the scales plus the bias. If `is_invariant`, any number of rows runs the same machine code."""
    tile, (outputs, inputs) = _tile(x, is_invariant), weight.shape
    out = x.new_empty((len(x), outputs), dtype=dtype)
    _matmul[(triton.cdiv(len(x), tile.rows) * triton.cdiv(outputs, tile.outputs),)](
        *(x, weight, scales, bias, out, len(x)),
        *(outputs, inputs, tile.rows, tile.outputs, tile.input_bytes // x.itemsize),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
