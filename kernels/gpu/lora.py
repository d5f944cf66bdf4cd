"""LoRA over a batch that mixes adapters: `shrink` multiplies by A and `expand` by B, as in Punica.

A program takes a tile of tokens, and loops over the adapters that any of them uses.
"""

import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.interface import LowRank, TokenBatch

_ROWS = tl.constexpr(16)
_RANKS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    shrunk: tl.tensor,  # [token, part, rank]
    rows: int,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    part = tl.program_id(1)
    k = tl.program_id(2) * _RANKS + tl.arange(0, _RANKS)[None, :]
    column = tl.arange(0, _COLUMNS)
    slot_of = tl.load(slots + row, row < rows, -1)
    for slot in range(SLOTS):
        rank = tl.load(ranks + slot * PARTS + part)
        if (tl.sum((slot_of == slot).to(tl.int32)) > 0) & (tl.program_id(2) * _RANKS < rank):
            acc = tl.zeros((_ROWS, _RANKS), tl.float32)
            weight_ptrs = down + ((slot * PARTS + part) * RANK + k).to(tl.int64) * INPUTS + column[:, None]
            for start in range(0, INPUTS, _COLUMNS):
                inside = column < INPUTS - start
                values = tl.load(x + row * INPUTS + start + column[None, :], (row < rows) & inside[None, :], 0.0)
                weights = tl.load(weight_ptrs + start, (k < rank) & inside[:, None], 0.0)
                acc = tl.dot(values, weights, acc, input_precision="ieee")
            tl.store(shrunk + (row * PARTS + part) * RANK + k, acc, (slot_of == slot) & (k < rank))


@triton.jit(do_not_specialize=["rows"])
def _expand(
    shrunk: tl.tensor,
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
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    part = tl.program_id(1)
    first = tl.load(ends + part - 1, part > 0, 0) + tl.program_id(2) * _COLUMNS
    end = tl.load(ends + part)
    slot_of = tl.load(slots + row, row < rows, -1)
    if (first >= end) | (tl.max(slot_of) < 0):
        return
    column = first + tl.arange(0, _COLUMNS)[None, :]
    acc = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for slot in range(SLOTS):
        rank = tl.where(tl.sum((slot_of == slot).to(tl.int32)) > 0, tl.load(ranks + slot * PARTS + part), 0)
        for start in range(0, rank, _RANKS):
            k = start + tl.arange(0, _RANKS)
            values = tl.load(
                shrunk + (row * PARTS + part) * RANK + k[None, :], (slot_of == slot) & (k < rank)[None, :], 0.0
            )
            weight_ptrs = up + (slot * RANK + k[:, None]).to(tl.int64) * OUTPUTS + column
            weights = tl.load(weight_ptrs, (k < rank)[:, None] & (column < end), 0.0)
            acc = tl.dot(values, weights, acc, input_precision="ieee")
    out_ptrs = out + row * OUTPUTS + column
    inside = (slot_of >= 0) & (column < end)
    tl.store(out_ptrs, tl.load(out_ptrs, inside, 0.0).to(tl.float32) + acc, inside)


def adapt(x: Tensor, out: Tensor, adapters: LowRank, batch: TokenBatch) -> None:
    assert batch.adapter_slots is not None
    if "slots" not in batch.derived:
        batch.derived["slots"] = batch.adapter_slots.index_select(0, batch.table_rows)
    count, parts, rank, inputs = adapters.down.shape
    rows, outputs = out.shape
    slots = batch.derived["slots"]
    shrunk = x.new_empty((rows, parts, rank))
    tiles = triton.cdiv(rows, _ROWS.value)
    _shrink[tiles, parts, triton.cdiv(rank, _RANKS.value)](
        x, adapters.down, adapters.ranks, slots, shrunk, rows, SLOTS=count, PARTS=parts, RANK=rank, INPUTS=inputs
    )
    _expand[tiles, parts, triton.cdiv(outputs, _COLUMNS.value)](
        shrunk,
        adapters.up,
        adapters.ranks,
        adapters.ends,
        slots,
        out,
        rows,
        SLOTS=count,
        PARTS=parts,
        RANK=rank,
        OUTPUTS=outputs,
    )
