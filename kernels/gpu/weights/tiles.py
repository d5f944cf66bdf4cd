"""Chooses the tile of a matmul, by the weight's layout, the activations' type and the number of rows."""

from dataclasses import dataclass, replace

import torch

from tune.kernels.gpu.weights.activations import fp8_chunk_size
from tune.kernels.gpu.weights.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Tile:
    """The block sizes and launch settings of a matmul."""

    rows: int
    outputs: int
    inputs: int  # in one step of the loop
    warps: int = 4
    stages: int = 3
    chunk_size: int = 0  # if not 0, inputs are multiplied so many at a time, and each such sum is scaled
    splits: int = 1  # how many chunks the warps take side by side, each with a sum of its own


@dataclass(frozen=True, kw_only=True)
class _Tiles:
    """The tiles of one kind of product. For batch invariance, the middle one serves any number of rows."""

    small: Tile
    middle: Tile
    large: Tile
    most_small_rows: int = 32
    most_middle_rows: int = 128

    def choose(self, rows: int, is_invariant: bool) -> Tile:
        if is_invariant or self.most_small_rows < rows <= self.most_middle_rows:
            return self.middle
        return self.small if rows <= self.most_small_rows else self.large


# Few rows are bound by reading weights, and narrow tiles spread that over the whole chip.
_WHOLE_ROWS = _Tiles(
    small=Tile(rows=16, outputs=32, inputs=256, stages=4),
    middle=Tile(rows=64, outputs=64, inputs=128),
    large=Tile(rows=128, outputs=128, inputs=64, warps=8),
)
# Unpacking needs more warps than a narrow tile has outputs for, so the warps split the inputs.
_GROUPS = _Tiles(
    small=Tile(rows=8, outputs=32, inputs=512, warps=8, stages=4, splits=16),
    middle=Tile(rows=32, outputs=32, inputs=256, warps=8, stages=4, splits=8),
    large=Tile(rows=64, outputs=128, inputs=64),
    most_small_rows=8,
)
# An H100 has FP8 instructions only for 64 outputs or more.
_FP8 = _Tiles(
    small=Tile(rows=16, outputs=64, inputs=256, stages=4),
    middle=Tile(rows=64, outputs=64, inputs=128, stages=4),
    large=Tile(rows=128, outputs=128, inputs=128, warps=8),
)
# Without the matrix units, larger ones run out of registers.
_FLOAT32 = Tile(rows=32, outputs=64, inputs=32)


def for_matrix(layout: Layout, dtype: torch.dtype, rows: int, is_invariant: bool) -> Tile:
    """`dtype` is that of the prepared activations."""
    if dtype == torch.float8_e4m3fn:
        tile = _FP8.choose(rows, is_invariant)
        chunk_size = fp8_chunk_size(layout)
        return replace(tile, chunk_size=chunk_size, inputs=min(tile.inputs, 2 * chunk_size))
    if not layout.group_size:
        return _FLOAT32 if dtype == torch.float32 else _WHOLE_ROWS.choose(rows, is_invariant)
    chunk_size = layout.chunk_size
    if dtype == torch.float32:
        return replace(_FLOAT32, outputs=32, inputs=chunk_size, chunk_size=chunk_size)
    tile = _GROUPS.choose(rows, is_invariant)
    if tile.splits == 1:
        return replace(tile, chunk_size=chunk_size, inputs=min(tile.inputs, 2 * chunk_size))
    splits = min(tile.inputs // chunk_size, tile.splits)
    return replace(
        tile, chunk_size=chunk_size, splits=splits, inputs=splits * chunk_size, warps=min(splits, tile.warps)
    )


def for_experts(layout: Layout, dtype: torch.dtype, mean_rows: int, is_invariant: bool) -> Tile:
    """`mean_rows` is the number of assignments to an expert, on average and rounded up."""
    if layout.group_size or dtype == torch.float8_e4m3fn:
        return for_matrix(layout, dtype, 2 * mean_rows, is_invariant)  # the busiest have far more than the mean
    rows = 64 if is_invariant or mean_rows > 16 else 16
    if dtype == torch.float32:
        return replace(_FLOAT32, rows=min(rows, _FLOAT32.rows))
    return Tile(rows=rows, outputs=64, inputs=128)
