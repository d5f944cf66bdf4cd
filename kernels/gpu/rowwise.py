"""The kernels that treat each token by itself: embedding, RMSNorm and the gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


@triton.jit
def _embed(
    token_ids: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted = tl.load(token_ids + row).to(tl.int64) - FIRST
    token = tl.minimum(tl.maximum(wanted, 0), TOKENS - 1)
    values = tl.load(table + token * WIDTH + column, column < WIDTH).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + token)
    tl.store(out + row * WIDTH + column, tl.where(token == wanted, values, 0.0), column < WIDTH)


def embed(token_ids: Tensor, table: Tensor, scales: Tensor | None, first: int) -> Tensor:
    rows, width = len(token_ids), table.shape[1]
    out = table.new_empty((rows, width), dtype=torch.float32)
    _embed[rows, triton.cdiv(width, _COLUMNS)](token_ids, table, scales, out, first, len(table), width, _COLUMNS)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    gain = tl.load(weight + column, inside, 0.0)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0)
        tl.store(residual + at, values, inside)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + at, values * scale * gain, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows, width = x.shape
    out, columns = x.new_empty((rows, width), dtype=dtype), triton.next_power_of_2(width)
    _rms_norm[(rows,)](x, residual, weight, out, eps, width, columns, num_warps=min(max(columns // 512, 1), 16))
    return out


@triton.jit
def _gate(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(x + 2 * row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate / (1 + tl.exp(-gate)) * up, column < WIDTH)


def gate(x: Tensor) -> Tensor:
    """Returns silu(first half) * second half."""
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty((rows, width))
    _gate[rows, triton.cdiv(width, _COLUMNS)](x, out, width, _COLUMNS)
    return out
