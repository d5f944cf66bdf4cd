"""Mixture-of-experts kernels: top-k routing, a matmul grouped by expert, and the weighted sum of the outputs.

An assignment is one token's choice of one expert, numbered `token * choices + choice`. The assignments are sorted by
expert on the device, so one CUDA graph serves any routing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.interface import TokenBatch

_BLOCK = tl.constexpr(1024)
_LOWEST = tl.constexpr(-1e30)  # above an expert that is already taken, so that no logits can choose one twice
_TILE_OUTPUTS = 64
_TILE_INPUT_BYTES = 256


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
    """Picks one token's top experts. `rank` is an expert's place among the choices, or -1."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, LANES)
    scores = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0.0)
    scores = tl.where(expert < EXPERTS, tl.where(scores > _LOWEST, scores, _LOWEST), -math.inf)
    probs = tl.exp(scores - tl.max(scores))
    rank = tl.full((LANES,), -1, tl.int32)
    for choice in range(CHOICES):
        rank = tl.where(expert == tl.argmax(tl.where(rank < 0, scores, -math.inf), 0), choice, rank)
    if NORMALISES:
        probs = tl.where(rank < 0, 0.0, probs)
    is_padding = tl.load(table_rows + row) == padding_row
    tl.store(chosen + row * CHOICES + rank, tl.where(is_padding, -1, expert), rank >= 0)
    tl.store(weights + row * CHOICES + rank, tl.where(is_padding, 0.0, probs / tl.sum(probs)), rank >= 0)


def route(logits: Tensor, choices: int, normalises: bool, batch: TokenBatch) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen = logits.new_empty((rows, choices), dtype=torch.int32)
    weights = logits.new_empty((rows, choices))
    _route[(rows,)](
        logits,
        batch.table_rows,
        chosen,
        weights,
        batch.padding_row,
        NORMALISES=normalises,
        EXPERTS=experts,
        CHOICES=choices,
        LANES=triton.next_power_of_2(experts),
        num_warps=1,
    )
    return chosen, weights


@triton.jit(do_not_specialize=["tokens"])
def _sort(
    chosen: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    FIRST: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """Lists the assignments of one expert in its row of `assignments`, and counts them."""
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    for start in range(0, tokens * CHOICES, _BLOCK):
        assignment = start + tl.arange(0, _BLOCK)
        is_own = (tl.load(chosen + assignment, assignment < tokens * CHOICES, -1) == FIRST + expert).to(tl.int32)
        tl.store(assignments + expert * tokens + count + tl.cumsum(is_own, 0) - 1, assignment, is_own > 0)
        count += tl.sum(is_own)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    ASSIGNMENTS_PER_ROW: tl.constexpr,  # of x
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Multiplies a tile of one expert's assignments by its weight. The experts' tiles are numbered end to end."""
    tile = tl.program_id(0)
    lane = tl.arange(0, LANES)
    tiles = tl.cdiv(tl.load(counts + lane, lane < EXPERTS, 0), TILE_ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    index = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    exists = index < tl.load(counts + expert)
    assignment = tl.load(assignments + expert * tokens + index, exists, 0).to(tl.int64)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    column = tl.arange(0, TILE_INPUTS)
    weight_row = expert.to(tl.int64) * OUTPUTS + output

    acc = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    x_ptrs = x + assignment // ASSIGNMENTS_PER_ROW * INPUTS + column[None, :]
    weight_ptrs = weight + weight_row * INPUTS + column[:, None]
    for start in range(0, INPUTS, TILE_INPUTS):
        inside = column < INPUTS - start
        values = tl.load(x_ptrs + start, exists & inside[None, :], 0.0)
        weights = tl.load(weight_ptrs + start, (output < OUTPUTS) & inside[:, None], 0)
        acc = tl.dot(values, weights.to(values.dtype), acc, input_precision="ieee")
    if scales is not None:
        acc *= tl.load(scales + weight_row, output < OUTPUTS, 0.0)
    tl.store(out + assignment * OUTPUTS + output, acc, exists & (output < OUTPUTS))


class Assignments:
    """A step's assignments, sorted by expert. It keeps those to the `experts` experts from the id `first` on."""

    def __init__(self, chosen: Tensor, first: int, experts: int, is_invariant: bool) -> None:
        self._tokens = len(chosen)
        self._total = chosen.numel()
        self._by_expert = chosen.new_empty((experts, len(chosen)))
        self._counts = chosen.new_empty(experts)
        self._tile_rows = 64 if is_invariant or self._total > 16 * experts else 16
        _sort[(experts,)](chosen, self._by_expert, self._counts, len(chosen), FIRST=first, CHOICES=chosen.shape[1])

    def matmul(self, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        """Returns a row for each assignment: its row of x times its expert's weight, or zeros if that is not here.

        x has a row for each token, or one for each assignment.
        """
        experts, outputs, inputs = weight.shape
        rows = min(self._tile_rows, 128 // x.itemsize)
        out = x.new_zeros((self._total, outputs))
        tiles = min(self._total, self._total // rows + experts)
        _grouped[tiles, triton.cdiv(outputs, _TILE_OUTPUTS)](
            x,
            weight,
            scales,
            self._by_expert,
            self._counts,
            out,
            self._tokens,
            ASSIGNMENTS_PER_ROW=self._total // len(x),
            EXPERTS=experts,
            OUTPUTS=outputs,
            INPUTS=inputs,
            LANES=triton.next_power_of_2(experts),
            TILE_ROWS=rows,
            TILE_OUTPUTS=_TILE_OUTPUTS,
            TILE_INPUTS=_TILE_INPUT_BYTES // x.itemsize**2 * 2,
        )
        return out


@triton.jit
def _blend(
    outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((_BLOCK,), tl.float32)
    for choice in range(CHOICES):
        output = tl.load(outputs + row * STRIDE + choice * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        total += output * tl.load(weights + row * CHOICES + choice)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def blend(outputs: Tensor, weights: Tensor) -> Tensor:
    rows, choices = weights.shape
    width = outputs.shape[1] // choices
    out = outputs.new_empty((rows, width))
    _blend[rows, triton.cdiv(width, _BLOCK.value)](
        outputs, weights, out, STRIDE=outputs.stride(0), CHOICES=choices, WIDTH=width
    )
    return out
