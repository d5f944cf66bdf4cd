"""A mixture of experts: choosing them, a matmul grouped by expert, and blending the answers.

A pick is one choice of one token. The picks are sorted on the device, so one graph serves any routing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.interface import TokenBatch

_AT_ONCE = tl.constexpr(1024)
_LOWEST = tl.constexpr(-1e30)  # above an expert that is already taken, so that no logits can choose one twice
_TILE_OUTPUTS, _TILE_INPUT_BYTES = 64, 256


@triton.jit(do_not_specialize=["padding_row"])
def _route(
    logits: tl.tensor,
    table_rows: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    padding_row: int,
    NORMALISES: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    scores = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0.0)
    scores = tl.where(expert < EXPERTS, tl.where(scores > _LOWEST, scores, _LOWEST), -math.inf)
    shares, place = tl.exp(scores - tl.max(scores)), tl.full((LANES,), -1, tl.int32)
    for choice in range(CHOICES):
        place = tl.where(expert == tl.argmax(tl.where(place < 0, scores, -math.inf), 0), choice, place)
    if NORMALISES:
        shares = tl.where(place < 0, 0.0, shares)
    is_padding = tl.load(table_rows + row) == padding_row
    tl.store(chosen + row * CHOICES + place, tl.where(is_padding, -1, expert), place >= 0)
    tl.store(weights + row * CHOICES + place, tl.where(is_padding, 0.0, shares / tl.sum(shares)), place >= 0)


def route(logits: Tensor, choices: int, normalises: bool, batch: TokenBatch) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen, weights = logits.new_empty((rows, choices), dtype=torch.int32), logits.new_empty((rows, choices))
    _route[(rows,)](
        *(logits, batch.table_rows, chosen, weights, batch.padding_row),
        *(normalises, experts, choices, triton.next_power_of_2(experts)),
        num_warps=1,
    )
    return chosen, weights


@triton.jit(do_not_specialize=["tokens"])
def _sort(
    chosen: tl.tensor, picks: tl.tensor, counts: tl.tensor, tokens: int, FIRST: tl.constexpr, CHOICES: tl.constexpr
) -> None:
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for start in range(0, tokens * CHOICES, _AT_ONCE):
        pick = start + tl.arange(0, _AT_ONCE)
        is_own = (tl.load(chosen + pick, pick < tokens * CHOICES, -1) == FIRST + expert).to(tl.int32)
        tl.store(picks + expert * tokens + count + tl.cumsum(is_own, 0) - 1, pick, is_own > 0)
        count += tl.sum(is_own)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    PICKS_IN_A_ROW: tl.constexpr,  # of x
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    tile, lane = tl.program_id(0), tl.arange(0, LANES)
    tiles = tl.cdiv(tl.load(counts + lane, lane < EXPERTS, 0), TILE_ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    place = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    exists = place < tl.load(counts + expert)
    pick = tl.load(picks + expert * tokens + place, exists, 0).to(tl.int64)
    output, column = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :], tl.arange(0, TILE_INPUTS)
    weight_row = expert.to(tl.int64) * OUTPUTS + output

    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    x_at, weights_at = (
        x + pick // PICKS_IN_A_ROW * INPUTS + column[None, :],
        weight + weight_row * INPUTS + column[:, None],
    )
    for start in range(0, INPUTS, TILE_INPUTS):
        inside = column < INPUTS - start
        values = tl.load(x_at + start, exists & inside[None, :], 0.0)
        weights = tl.load(weights_at + start, (output < OUTPUTS) & inside[:, None], 0)
        total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + weight_row, output < OUTPUTS, 0.0)
    tl.store(out + pick * OUTPUTS + output, total, exists & (output < OUTPUTS))


class Picks:
    """Those of `chosen` that fall to so many experts from `first` on."""

    def __init__(self, chosen: Tensor, first: int, experts: int, is_invariant: bool) -> None:
        self._tokens, self._total = len(chosen), chosen.numel()
        self._picks, self._counts = chosen.new_empty((experts, len(chosen))), chosen.new_empty(experts)
        self._tile_rows = 64 if is_invariant or self._total > 16 * experts else 16
        _sort[(experts,)](chosen, self._picks, self._counts, len(chosen), first, chosen.shape[1])

    def matmul(self, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        """x has a row for each token, or for each pick. The result has one for each pick, or zeros."""
        experts, outputs, inputs = weight.shape
        rows = min(self._tile_rows, 128 // x.itemsize)
        out, tiles = x.new_zeros((self._total, outputs)), min(self._total, self._total // rows + experts)
        _grouped[tiles, triton.cdiv(outputs, _TILE_OUTPUTS)](
            *(x, weight, scales, self._picks, self._counts, out, self._tokens, self._total // len(x)),
            *(experts, outputs, inputs, triton.next_power_of_2(experts)),
            *(rows, _TILE_OUTPUTS, _TILE_INPUT_BYTES // x.itemsize**2 * 2),
        )
        return out


@triton.jit
def _blend(
    answers: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    total = tl.zeros((_AT_ONCE,), tl.float32)
    for choice in range(CHOICES):
        answer = tl.load(answers + row * STRIDE + choice * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        total += answer * tl.load(weights + row * CHOICES + choice)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def blend(answers: Tensor, weights: Tensor) -> Tensor:
    rows, choices = weights.shape
    out = answers.new_empty((rows, width := answers.shape[1] // choices))
    _blend[rows, triton.cdiv(width, _AT_ONCE.value)](answers, weights, out, answers.stride(0), choices, width)
    return out
