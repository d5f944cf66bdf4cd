"""Mixture-of-experts kernels: top-k routing, a matmul grouped by expert, and the weighted sum of the outputs.

An assignment is one token's choice of one expert, numbered `token * choices + choice`. The assignments are sorted by
expert on the device, so one CUDA graph serves any routing.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.weights import tiles
from tune.kernels.gpu.weights.activations import Routing, prepare
from tune.kernels.gpu.weights.packing import Run
from tune.kernels.gpu.weights.product import product
from tune.kernels.interface import TokenBatch

_BLOCK = tl.constexpr(1024)
_LOWEST = tl.constexpr(-1e30)  # above an expert that is already taken, so that no logits can choose one twice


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
    x: tl.tuple,
    planes: tl.tuple,
    slots: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    ASSIGNMENTS_PER_ROW: tl.constexpr,  # of x
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Multiplies a tile of one expert's assignments by its weight. The experts' tiles are numbered end to end."""
    tile = tl.program_id(0)
    lane = tl.arange(0, LANES)
    has_slot = tl.load(slots + lane, lane < EXPERTS, -1) >= 0
    tile_counts = tl.where(has_slot, tl.cdiv(tl.load(counts + lane, lane < EXPERTS, 0), TILE.rows), 0)
    is_before = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    index = (tile - tl.sum(tl.where(is_before, tile_counts, 0))) * TILE.rows + tl.arange(0, TILE.rows)
    exists = index < tl.load(counts + expert)
    assignment = tl.load(assignments + expert * tokens + index, exists, 0).to(tl.int64)
    output = tl.program_id(1) * TILE.outputs + tl.arange(0, TILE.outputs)
    is_output = output < LAYOUT.outputs
    stored_output = tl.load(slots + expert).to(tl.int64) * LAYOUT.stored_outputs + output

    acc = product(x, assignment // ASSIGNMENTS_PER_ROW, exists, planes, stored_output, is_output, LAYOUT, TILE)
    tl.store(out + assignment[:, None] * OUT_STRIDE + output[None, :], acc, exists[:, None] & is_output[None, :])


class Assignments:
    """A step's assignments, sorted by expert. It keeps those to the `experts` experts from the id `first` on."""

    def __init__(self, chosen: Tensor, first: int, experts: int) -> None:
        self._chosen = chosen
        self._first = first
        self._by_expert = chosen.new_empty((experts, len(chosen)))
        self._counts = chosen.new_empty(experts)
        _sort[(experts,)](chosen, self._by_expert, self._counts, len(chosen), FIRST=first, CHOICES=chosen.shape[1])

    def matmul(self, x: Tensor, runs: Sequence[Run], outputs: int, *, is_invariant: bool, has_fp8: bool) -> Tensor:
        """Returns a row for each assignment: its row of x times its expert's weight, or zeros if that is not here.

        x has a row for each token, or one for each assignment.
        """
        experts = len(self._counts)
        total = self._chosen.numel()
        out = x.new_zeros((total, outputs))
        for run in runs:
            assert run.slots is not None
            layout = run.weight.layout
            routing = Routing(chosen=self._chosen, first=self._first, slots=run.slots)
            activations = prepare(x, run.weight, has_fp8, routing)
            tile = tiles.for_experts(layout, activations.data.dtype, triton.cdiv(total, experts), is_invariant)
            _grouped[min(total, total // tile.rows + experts), triton.cdiv(layout.outputs, tile.outputs)](
                activations,
                run.weight.planes,
                run.slots,
                self._by_expert,
                self._counts,
                out[:, run.outputs],
                len(self._chosen),
                ASSIGNMENTS_PER_ROW=total // len(activations.data),
                EXPERTS=experts,
                LANES=triton.next_power_of_2(experts),
                OUT_STRIDE=outputs,
                LAYOUT=layout,
                TILE=tile,
                num_warps=tile.warps,
                num_stages=tile.stages,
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
