"""LoRA over a batch that mixes adapters. A tile of tokens passes over each adapter that one of them has."""

import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.interface import LowRank, TokenBatch

_ROWS, _RANKS, _COLUMNS = tl.constexpr(16), tl.constexpr(16), tl.constexpr(128)


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    low: tl.tensor,  # [token, part, rank]
    rows: int,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    row, part = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None], tl.program_id(1)
    k, column = tl.program_id(2) * _RANKS + tl.arange(0, _RANKS)[None, :], tl.arange(0, _COLUMNS)
    slot_of = tl.load(slots + row, row < rows, -1)
    for slot in range(SLOTS):
        rank = tl.load(ranks + slot * PARTS + part)
        if (tl.sum((slot_of == slot).to(tl.int32)) > 0) & (tl.program_id(2) * _RANKS < rank):
            total = tl.zeros((_ROWS, _RANKS), tl.float32)
            weights_at = down + ((slot * PARTS + part) * RANK + k).to(tl.int64) * INPUTS + column[:, None]
            for start in range(0, INPUTS, _COLUMNS):
                inside = column < INPUTS - start
                values = tl.load(x + row * INPUTS + start + column[None, :], (row < rows) & inside[None, :], 0.0)
                weights = tl.load(weights_at + start, (k < rank) & inside[:, None], 0.0)
                total = tl.dot(values, weights, total, input_precision="ieee")
            tl.store(low + (row * PARTS + part) * RANK + k, total, (slot_of == slot) & (k < rank))


@triton.jit(do_not_specialize=["rows"])
def _expand(
    low: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    ends: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    rows: int,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    row, part = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None], tl.program_id(1)
    first, end = tl.load(ends + part - 1, part > 0, 0) + tl.program_id(2) * _COLUMNS, tl.load(ends + part)
    slot_of = tl.load(slots + row, row < rows, -1)
    if (first >= end) | (tl.max(slot_of) < 0):
        return
    column, total = first + tl.arange(0, _COLUMNS)[None, :], tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for slot in range(SLOTS):
        rank = tl.where(tl.sum((slot_of == slot).to(tl.int32)) > 0, tl.load(ranks + slot * PARTS + part), 0)
        for start in range(0, rank, _RANKS):
            k = start + tl.arange(0, _RANKS)
            values = tl.load(
                low + (row * PARTS + part) * RANK + k[None, :], (slot_of == slot) & (k < rank)[None, :], 0.0
            )
            weights_at = up + (slot * RANK + k[:, None]).to(tl.int64) * OUTPUTS + column
            weights = tl.load(weights_at, (k < rank)[:, None] & (column < end), 0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
    at, inside = out + row * OUTPUTS + column, (slot_of >= 0) & (column < end)
    tl.store(at, tl.load(at, inside, 0.0).to(tl.float32) + total, inside)


def adapt(x: Tensor, out: Tensor, adapters: LowRank, batch: TokenBatch) -> None:
    assert batch.adapter_slots is not None
    if "slots" not in batch.derived:
        batch.derived["slots"] = batch.adapter_slots.index_select(0, batch.table_rows)
    (count, parts, rank, inputs), (rows, outputs), slots = adapters.down.shape, out.shape, batch.derived["slots"]
    low, tiles = x.new_empty((rows, parts, rank)), triton.cdiv(rows, _ROWS.value)
    _shrink[tiles, parts, triton.cdiv(rank, _RANKS.value)](
        x, adapters.down, adapters.ranks, slots, low, rows, count, parts, rank, inputs
    )
    _expand[tiles, parts, triton.cdiv(outputs, _COLUMNS.value)](
        low, adapters.up, adapters.ranks, adapters.ends, slots, out, rows, count, parts, rank, outputs
    )
