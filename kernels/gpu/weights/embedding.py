"""Looks up the rows of a packed matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.weights.dequantize import load_factors, load_levels
from tune.kernels.gpu.weights.layout import Packed

_COLUMNS = tl.constexpr(1024)


@triton.jit
def _embed(
    token_ids: tl.tensor,
    planes: tl.tuple,
    columns: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = LAYOUT.chunk_size
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS // CHUNK)[:, None] * CHUNK
    token = tl.load(token_ids + row).to(tl.int64) - FIRST
    is_own = (token >= 0) & (token < LAYOUT.outputs)

    values = load_levels(planes, token, is_own, start, LAYOUT, CHUNK, tl.float32)
    if planes.scales is not None:
        values *= load_factors(planes.scales, planes.block_scales, token, is_own, start, LAYOUT)
    if planes.offsets is not None:
        values += load_factors(planes.offsets, planes.block_offsets, token, is_own, start, LAYOUT)
    if planes.row_scales is not None:
        values *= tl.load(planes.row_scales + token, is_own, 0.0)

    column = start + tl.arange(0, CHUNK)[None, :]
    inside = column < LAYOUT.width
    if columns is not None:
        column = tl.load(columns + column, inside, -1)
        inside = column >= 0
    tl.store(out + row * INPUTS + column, tl.where(is_own, values, 0.0), inside)


def embed(token_ids: Tensor, table: Packed, inputs: int, first: int) -> Tensor:
    """Returns float32 [tokens, inputs]. The table's row 0 is the token `first`, and a token outside it gives zeros."""
    out = token_ids.new_empty((len(token_ids), inputs), dtype=torch.float32)
    _embed[len(token_ids), triton.cdiv(table.layout.width, _COLUMNS.value)](
        token_ids, table.planes, table.columns, out, FIRST=first, INPUTS=inputs, LAYOUT=table.layout
    )
    return out
