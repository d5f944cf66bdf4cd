"""Mixture-of-experts kernels: a matmul grouped by expert, and the weighted sum of the outputs.

An assignment is one token's choice of one expert, numbered `token * choices + choice`. The assignments are sorted by
expert on the device, so one CUDA graph serves any routing.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.weights import tiles
from tune.kernels.gpu.weights.activations import Routing, prepare
from tune.kernels.gpu.weights.packing import Run
from tune.kernels.gpu.weights.product import product

_BLOCK = tl.constexpr(1024)


@dataclass(frozen=True, kw_only=True)
class Stack:
    """One matrix for each of `count` experts or heads, on the device."""

    runs: list[Run]
    count: int
    outputs: int
    biases: Tensor | None  # [count, outputs]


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
    biases: tl.tensor,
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
    if biases is not None:
        acc += tl.load(biases + expert * OUT_STRIDE + output, is_output, 0.0).to(tl.float32)[None, :]
    tl.store(out + assignment[:, None] * OUT_STRIDE + output[None, :], acc, exists[:, None] & is_output[None, :])


class Assignments:
    """A step's assignments, sorted by expert. It keeps those to the `experts` experts from the id `first` on."""

    def __init__(self, chosen: Tensor, first: int, experts: int) -> None:
        self._chosen = chosen
        self._first = first
        self._by_expert = chosen.new_empty((experts, len(chosen)))
        self._counts = chosen.new_empty(experts)
        _sort[(experts,)](chosen, self._by_expert, self._counts, len(chosen), FIRST=first, CHOICES=chosen.shape[1])

    def matmul(self, x: Tensor, stack: Stack, *, is_invariant: bool, has_fp8: bool) -> Tensor:
        """Returns a row for each assignment: its row of x through its expert's matrix, or zeros if that is not here.

        x has a row for each token, or one for each assignment.
        """
        experts = len(self._counts)
        total = self._chosen.numel()
        out = x.new_zeros((total, stack.outputs))
        for run in stack.runs:
            assert run.slots is not None
            layout = run.weight.layout
            routing = Routing(chosen=self._chosen, first=self._first, slots=run.slots)
            activations = prepare(x, run.weight, has_fp8, routing)
            tile = tiles.for_experts(layout, activations.data.dtype, triton.cdiv(total, experts), is_invariant)
            _grouped[min(total, total // tile.rows + experts), triton.cdiv(layout.outputs, tile.outputs)](
                activations,
                run.weight.planes,
                None if stack.biases is None else stack.biases[:, run.outputs],
                run.slots,
                self._by_expert,
                self._counts,
                out[:, run.outputs],
                len(self._chosen),
                ASSIGNMENTS_PER_ROW=total // len(activations.data),
                EXPERTS=experts,
                LANES=triton.next_power_of_2(experts),
                OUT_STRIDE=stack.outputs,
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
