"""The matmul for what cuBLAS does not offer: quantized weights, and results that do not depend on the batch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.weights import tiles
from tune.kernels.gpu.weights.activations import prepare
from tune.kernels.gpu.weights.packing import Run
from tune.kernels.gpu.weights.product import product

_GROUP_ROW_TILES = tl.constexpr(8)  # programs that run at once then share weights and rows in the L2 cache


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tuple,
    planes: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    OUT_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    programs_per_group = _GROUP_ROW_TILES * ((LAYOUT.outputs + TILE.outputs - 1) // TILE.outputs)
    first_tile = tl.program_id(0) // programs_per_group * _GROUP_ROW_TILES
    index_in_group = tl.program_id(0) % programs_per_group
    height = tl.minimum(tl.cdiv(rows, TILE.rows) - first_tile, _GROUP_ROW_TILES)
    row = ((first_tile + index_in_group % height) * TILE.rows + tl.arange(0, TILE.rows)).to(tl.int64)
    output = (index_in_group // height * TILE.outputs + tl.arange(0, TILE.outputs)).to(tl.int64)
    is_row = row < rows
    is_output = output < LAYOUT.outputs

    acc = product(x, row, is_row, planes, output, is_output, LAYOUT, TILE)
    if bias is not None:
        acc += tl.load(bias + output, is_output, 0.0).to(tl.float32)[None, :]
    tl.store(out + row[:, None] * OUT_STRIDE + output[None, :], acc, is_row[:, None] & is_output[None, :])


def matmul(
    x: Tensor, runs: Sequence[Run], bias: Tensor | None, dtype: torch.dtype, *, is_invariant: bool, has_fp8: bool
) -> Tensor:
    """Returns x Wᵀ plus the bias. If `is_invariant`, any number of rows runs the same machine code."""
    out = x.new_empty((len(x), runs[-1].outputs.stop), dtype=dtype)
    for run in runs:
        layout = run.weight.layout
        activations = prepare(x, run.weight, has_fp8)
        tile = tiles.for_matrix(layout, activations.data.dtype, len(x), is_invariant)
        _matmul[(triton.cdiv(len(x), tile.rows) * triton.cdiv(layout.outputs, tile.outputs),)](
            activations,
            run.weight.planes,
            None if bias is None else bias[run.outputs],
            out[:, run.outputs],
            len(x),
            OUT_STRIDE=out.shape[1],
            LAYOUT=layout,
            TILE=tile,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return out
