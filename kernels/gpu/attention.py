"""Paged attention over a flat batch: one kernel for prefill and decode, and one that merges split contexts (split-KV).

worklist.py cuts a step into tasks, and a program runs one task for one KV head. Its rows are that KV head's query
heads, for each token of the task. It reads the keys in tiles at fixed positions, with an online softmax. So unless a
context is split, a token's result does not depend on its batch.

In a quantized cache, a key's scale multiplies its score. A value's scale multiplies its codes, since an attention
weight times a scale can be too small for float16.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu import worklist
from tune.kernels.gpu.paging import locate, locate_scales, shape_of, widen
from tune.kernels.gpu.worklist import MERGE_WORDS, TASK_WORDS
from tune.kernels.interface import AttentionParams, NoKernel, TokenBatch

_KEY_TILE_BYTES = 8 << 10  # of keys, and as many of values
_MAX_SPLITS = 128  # of a step's keys
_LOG2_E = tl.constexpr(math.log2(math.e))
_SLOTS_AT_ONCE = tl.constexpr(32)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees no key of its split gives no NaN


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [slot, token of the tile, head, head size]
    partial_lse: tl.tensor,  # [slot, token of the tile, head], the log-sum-exp to base 2
    slopes: tl.tensor,
    table_width: int,
    scale: float,  # includes log2(e)
    CAP: tl.constexpr,  # also times log2(e)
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
    """Writes a task's attention to `out`, or to its slot of `partials` if its context is split."""
    IS_QUANTIZED: tl.constexpr = cache.dtype.element_ty.is_int()
    task = tasks + tl.program_id(0) // KV_HEADS * TASK_WORDS
    kv_head = tl.program_id(0) % KV_HEADS
    first = tl.load(task).to(tl.int64)
    count = tl.load(task + 1)
    slot = tl.load(task + 6)
    table = tables + tl.load(task + 2) * table_width
    position = tl.load(task + 3)
    first_key = tl.load(task + 4)
    end = tl.load(task + 5)
    if count == 0:
        return
    token = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dim = tl.arange(0, DIMS)[None, :]
    query_mask = (token < count)[:, None] & (dim < HEAD_SIZE)
    queries = tl.load(q + ((first + token) * Q_STRIDE + head * HEAD_SIZE)[:, None] + dim, query_mask, 0.0)
    query_position = (position + token)[:, None]

    row_max = tl.full((ROWS,), _NO_SCORE, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, DIMS), tl.float32)
    for start in range(first_key, end, KEYS):
        key = start + tl.arange(0, KEYS)
        key_mask = key < end
        if WINDOW:
            key_mask &= key > position - WINDOW
        block = tl.load(table + key // BLOCK_SIZE, key_mask, 0).to(tl.int64)
        page = block * (2 * KV_HEADS) + kv_head
        offset = key % BLOCK_SIZE
        kv_mask = key_mask[:, None] & (dim < HEAD_SIZE)  # a block's previous owner may have left NaN
        keys = tl.load(locate(cache, page, offset, HEAD_SIZE, BLOCK_SIZE)[:, None] + dim, kv_mask, 0)
        values = tl.load(locate(cache, page + KV_HEADS, offset, HEAD_SIZE, BLOCK_SIZE)[:, None] + dim, kv_mask, 0)
        if IS_QUANTIZED:
            key_scales = tl.load(locate_scales(cache, page, offset, HEAD_SIZE, BLOCK_SIZE), key_mask, 0.0)
            value_scales = tl.load(locate_scales(cache, page + KV_HEADS, offset, HEAD_SIZE, BLOCK_SIZE), key_mask, 0.0)
            keys = widen(keys, queries.dtype)
            values = (widen(values, tl.float32) * value_scales[:, None]).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if IS_QUANTIZED:
            scores *= key_scales[None, :]
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if slopes is not None:
            scores += tl.load(slopes + head)[:, None] * _LOG2_E * (key[None, :] - query_position)
        if CAUSAL:
            scores = tl.where(key[None, :] <= tl.minimum(query_position, end - 1), scores, -math.inf)
        else:
            scores = tl.where(key_mask[None, :], scores, -math.inf)
        if WINDOW:
            scores = tl.where(key[None, :] > query_position - WINDOW, scores, -math.inf)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")

    row_sum = tl.maximum(row_sum, 1.0)  # it is less only if no key was seen
    acc /= row_sum[:, None]
    if slot < 0:
        tl.store(out + ((first + token) * (KV_HEADS * GROUP) + head)[:, None] * HEAD_SIZE + dim, acc, query_mask)
    else:
        partial = (slot * (ROWS // GROUP) + token) * (KV_HEADS * GROUP) + head
        tl.store(partials + partial[:, None] * HEAD_SIZE + dim, acc, query_mask)
        tl.store(partial_lse + partial, row_max + tl.log2(row_sum), token < count)


@triton.jit
def _merge(
    merges: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Combines the partial results of one split context and one head, weighted by their log-sum-exp."""
    merge = merges + tl.program_id(0) * MERGE_WORDS
    head = tl.program_id(1)
    dim = tl.arange(0, DIMS)
    first = tl.load(merge).to(tl.int64)
    count = tl.load(merge + 1)
    first_slot = tl.load(merge + 2)
    slots = tl.load(merge + 3)
    for token in range(count):
        row_max = tl.full((), _NO_SCORE, tl.float32)
        row_sum = tl.zeros((), tl.float32)
        acc = tl.zeros((DIMS,), tl.float32)
        for start in range(0, slots, _SLOTS_AT_ONCE):
            slot = start + tl.arange(0, _SLOTS_AT_ONCE)
            partial = ((first_slot + slot) * TILE + token) * HEADS + head
            scores = tl.load(partial_lse + partial, slot < slots, -math.inf)
            mask = (slot < slots)[:, None] & (dim < HEAD_SIZE)[None, :]
            values = tl.load(partials + partial[:, None] * HEAD_SIZE + dim[None, :], mask, 0.0)
            new_max = tl.maximum(row_max, tl.max(scores))
            weights = tl.exp2(scores - new_max)
            rescale = tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights)
            acc = acc * rescale + tl.sum(weights[:, None] * values, 0)
        tl.store(out + ((first + token) * HEADS + head) * HEAD_SIZE + dim, acc / row_sum, dim < HEAD_SIZE)


def attention(
    q: Tensor, cache: Tensor, batch: TokenBatch, scale: float, params: AttentionParams, programs: int
) -> Tensor:
    """Runs attention. Long contexts are split until there is work for about `programs` programs."""
    shape = shape_of(cache)
    tables = batch.block_tables
    heads = q.shape[1] // shape.head_size
    dims = max(16, triton.next_power_of_2(shape.head_size))
    if heads % shape.kv_heads:
        raise NoKernel(f"{heads} query heads cannot share {shape.kv_heads} KV heads")
    group = heads // shape.kv_heads
    is_float32 = q.dtype == torch.float32
    # Hopper's matrix instruction has 64 rows. A decode fills few of them, but it waits for memory anyway.
    rows = max(16 if is_float32 else 64, triton.next_power_of_2(group))
    keys = min(max(_KEY_TILE_BYTES // (dims * q.itemsize), 16), 32 if is_float32 else 64)
    splits = min(max(programs // shape.kv_heads, 1), _MAX_SPLITS)
    tiling = (rows // group, keys, splits, params.window, params.is_causal)
    if tiling not in batch.derived:  # layers that are tiled alike share a worklist
        batch.derived[tiling] = worklist.plan(batch, *tiling)
    work: worklist.Worklist = batch.derived[tiling]

    out = q.new_empty(q.shape)
    partial_lse = q.new_empty((work.slots, rows // group, heads), dtype=torch.float32)
    partials = partial_lse.new_empty((*partial_lse.shape, shape.head_size))
    # Loads of table entries and of keys share the pipeline's stages. With fewer than 5, none overlaps the arithmetic.
    stages = 3 if is_float32 else 5
    _attend[(len(work.tasks) * shape.kv_heads,)](
        q,
        cache,
        tables,
        work.tasks,
        out,
        partials,
        partial_lse,
        params.slopes,
        tables.stride(0),
        scale * _LOG2_E.value,
        CAP=params.cap * _LOG2_E.value,
        WINDOW=params.window,
        CAUSAL=params.is_causal,
        Q_STRIDE=q.stride(0),
        GROUP=group,
        KV_HEADS=shape.kv_heads,
        HEAD_SIZE=shape.head_size,
        BLOCK_SIZE=shape.block_size,
        ROWS=rows,
        KEYS=keys,
        DIMS=dims,
        num_stages=stages,
    )
    if len(work.merges):
        _merge[len(work.merges), heads](
            work.merges,
            partials,
            partial_lse,
            out,
            HEADS=heads,
            HEAD_SIZE=shape.head_size,
            TILE=rows // group,
            DIMS=dims,
            num_stages=1,
        )
    return out
