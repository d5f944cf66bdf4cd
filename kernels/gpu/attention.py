"""Paged attention over a flat batch: one kernel for prefill and decode, and one that joins split contexts.

A program's rows are the query heads of one KV head, for each token of a tile. Keys come in runs that are fixed by
their position, so unless a context is split, a token's result does not depend on its batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu import worklist
from tune.kernels.gpu.paging import shape_of
from tune.kernels.gpu.worklist import MERGE_WORDS, TASK_WORDS
from tune.kernels.interface import AttentionParams, NoKernel, TokenBatch

_RUN_BYTES = 8 << 10  # of keys, and as many of values
_MOST_SHARES = 128
_LOG2_E = tl.constexpr(math.log2(math.e))
_SLOTS_AT_ONCE = tl.constexpr(32)
_NO_SCORE = tl.constexpr(-1e30)  # finite, for a row that sees no key of its part


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # [slot, token of the tile, head, head size]
    part_weights: tl.tensor,  # [slot, token of the tile, head], as logarithms to base 2
    slopes: tl.tensor,
    table_width: int,
    scale: float,  # includes log2(e)
    CAP: tl.constexpr,  # likewise
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    task, kv_head = tasks + tl.program_id(0) // KV_HEADS * TASK_WORDS, tl.program_id(0) % KV_HEADS
    first, count, slot = tl.load(task).to(tl.int64), tl.load(task + 1), tl.load(task + 6)
    table, position = tables + tl.load(task + 2) * table_width, tl.load(task + 3)
    first_key, end = tl.load(task + 4), tl.load(task + 5)
    if count == 0:
        return
    token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dim = tl.arange(0, DIMS)[None, :]
    inside = (token < count)[:, None] & (dim < HEAD_SIZE)
    queries = tl.load(q + ((first + token) * Q_STRIDE + head * HEAD_SIZE)[:, None] + dim, inside, 0.0)
    own = (position + token)[:, None]

    top, total = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, DIMS), tl.float32)
    for start in range(first_key, end, KEYS):
        key = start + tl.arange(0, KEYS)
        kept = key < end
        if WINDOW:
            kept &= key > position - WINDOW
        block = tl.load(table + key // BLOCK_SIZE, kept, 0).to(tl.int64)
        at = cache + (((block * (2 * KV_HEADS) + kv_head) * BLOCK_SIZE + key % BLOCK_SIZE) * HEAD_SIZE)[:, None] + dim
        written = kept[:, None] & (dim < HEAD_SIZE)  # what another owner left may be NaN
        keys, values = tl.load(at, written, 0.0), tl.load(at + KV_HEADS * BLOCK_SIZE * HEAD_SIZE, written, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if slopes is not None:
            scores += tl.load(slopes + head)[:, None] * _LOG2_E * (key[None, :] - own)
        if CAUSAL:
            scores = tl.where(key[None, :] <= tl.minimum(own, end - 1), scores, -math.inf)
        else:
            scores = tl.where(kept[None, :], scores, -math.inf)
        if WINDOW:
            scores = tl.where(key[None, :] > own - WINDOW, scores, -math.inf)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")

    total = tl.maximum(total, 1.0)  # it is less only if no key was seen
    mixed /= total[:, None]
    if slot < 0:
        tl.store(out + ((first + token) * (KV_HEADS * GROUP) + head)[:, None] * HEAD_SIZE + dim, mixed, inside)
    else:
        part = (slot * (ROWS // GROUP) + token) * (KV_HEADS * GROUP) + head
        tl.store(parts + part[:, None] * HEAD_SIZE + dim, mixed, inside)
        tl.store(part_weights + part, top + tl.log2(total), token < count)


@triton.jit
def _merge(
    merges: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    merge, head, dim = merges + tl.program_id(0) * MERGE_WORDS, tl.program_id(1), tl.arange(0, DIMS)
    first, count = tl.load(merge).to(tl.int64), tl.load(merge + 1)
    first_slot, slots = tl.load(merge + 2), tl.load(merge + 3)
    for token in range(count):
        top, total, mixed = tl.full((), _NO_SCORE, tl.float32), tl.zeros((), tl.float32), tl.zeros((DIMS,), tl.float32)
        for start in range(0, slots, _SLOTS_AT_ONCE):
            slot = start + tl.arange(0, _SLOTS_AT_ONCE)
            part = ((first_slot + slot) * TILE + token) * HEADS + head
            scores = tl.load(part_weights + part, slot < slots, -math.inf)
            written = (slot < slots)[:, None] & (dim < HEAD_SIZE)[None, :]
            values = tl.load(parts + part[:, None] * HEAD_SIZE + dim[None, :], written, 0.0)
            new_top = tl.maximum(top, tl.max(scores))
            weights, kept = tl.exp2(scores - new_top), tl.exp2(top - new_top)
            top, total = new_top, total * kept + tl.sum(weights)
            mixed = mixed * kept + tl.sum(weights[:, None] * values, 0)
        tl.store(out + ((first + token) * HEADS + head) * HEAD_SIZE + dim, mixed / total, dim < HEAD_SIZE)


def attention(
    q: Tensor, cache: Tensor, batch: TokenBatch, scale: float, sight: AttentionParams, programs: int
) -> Tensor:
    """Long contexts are split until there is work for about so many `programs`."""
    shape, tables = shape_of(cache), batch.block_tables
    heads, dims = q.shape[1] // shape.head_size, max(16, triton.next_power_of_2(shape.head_size))
    if heads % shape.kv_heads:
        raise NoKernel(f"{heads} query heads cannot share {shape.kv_heads} KV heads")
    group, is_wide = heads // shape.kv_heads, q.dtype == torch.float32
    # Hopper's matrix instruction has 64 rows. A decode fills few of them, but it waits for memory anyway.
    rows = max(16 if is_wide else 64, triton.next_power_of_2(group))
    keys = min(max(_RUN_BYTES // (dims * q.itemsize), 16), 32 if is_wide else 64)
    cut = (rows // group, keys, min(max(programs // shape.kv_heads, 1), _MOST_SHARES), sight.window, sight.is_causal)
    if cut not in batch.derived:
        batch.derived[cut] = worklist.plan(batch, *cut)
    work: worklist.Worklist = batch.derived[cut]

    out = q.new_empty(q.shape)
    part_weights = q.new_empty((work.slots, rows // group, heads), dtype=torch.float32)
    parts = part_weights.new_empty((*part_weights.shape, shape.head_size))
    _attend[(len(work.tasks) * shape.kv_heads,)](
        *(q, cache, tables, work.tasks, out, parts, part_weights, sight.slopes, tables.stride(0)),
        *(scale * _LOG2_E.value, sight.cap * _LOG2_E.value, sight.window, sight.is_causal),
        *(q.stride(0), group, shape.kv_heads, shape.head_size, shape.block_size, rows, keys, dims),
        # The table's entries and the keys share the stages. With fewer than 5, no load overlaps the arithmetic.
        num_stages=3 if is_wide else 5,
    )
    if len(work.merges):
        _merge[len(work.merges), heads](
            work.merges, parts, part_weights, out, heads, shape.head_size, rows // group, dims, num_stages=1
        )
    return out
