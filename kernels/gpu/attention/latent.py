"""Latent attention (MLA) in its absorbed form, and the kernel that fills its cache.

It takes the same tasks as paged.py. All heads share the cached latents, and a tile of those is read once, as both keys
and values. A latent is so wide that a program has room for only some of the heads.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.attention import worklist
from tune.kernels.gpu.attention.softmax import LOG2_E, NO_SCORE, Partials, accumulate, write_result
from tune.kernels.gpu.attention.worklist import TASK_WORDS
from tune.kernels.gpu.tokenwise.headwise import head_stride
from tune.kernels.interface import TokenBatch

_QUERY_TILE_BYTES = 32 << 10
_KEY_TILE_BYTES = 16 << 10
_CACHED_AT_ONCE = 2048  # values, by one program


@triton.jit(do_not_specialize=["latents", "stride", "tokens", "table_width"])
def _cache_latents(
    latents: tl.tensor,
    stride: int,
    cache: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    tokens: int,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_token = token < tokens
    position = tl.load(positions + token, is_token, 0)
    table = tables + tl.load(table_rows + token, is_token, 0) * table_width
    block = tl.load(table + position // BLOCK_SIZE).to(tl.int64)
    inside = is_token & (column < WIDTH)
    values = tl.load(latents + token * stride + column, inside)
    tl.store(cache + block * BLOCK_STRIDE + position % BLOCK_SIZE * WIDTH + column, values, inside)


def cache_latents(latents: Tensor, cache: Tensor, batch: TokenBatch) -> None:
    tokens, width = latents.shape
    columns = triton.next_power_of_2(width)
    rows = max(_CACHED_AT_ONCE // columns, 1)
    _cache_latents[(triton.cdiv(tokens, rows),)](
        latents,
        latents.stride(0),
        cache,
        batch.positions,
        batch.table_rows,
        batch.block_tables,
        batch.block_tables.stride(0),
        tokens,
        WIDTH=width,
        BLOCK_SIZE=cache.shape[1],
        BLOCK_STRIDE=cache.stride(0),
        ROWS=rows,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["q", "q_stride", "rotated_q", "rotated_stride", "table_width"])
def _attend_to_latents(
    q: tl.tensor,
    q_stride: int,
    rotated_q: tl.tensor,
    rotated_stride: int,
    cache: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    tasks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    scale: float,  # includes log2(e)
    Q_HEAD_STRIDE: tl.constexpr,
    ROTATED_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT_DIMS: tl.constexpr,
    KEY_DIMS: tl.constexpr,
) -> None:
    """Runs one task for some heads. Neighbouring programs have the same task, so they share its keys in L2."""
    HEAD_TILES: tl.constexpr = (HEADS + SOME_HEADS - 1) // SOME_HEADS
    task = tasks + tl.program_id(0) // HEAD_TILES * TASK_WORDS
    count = tl.load(task + 1)
    if count == 0:
        return
    first = tl.load(task).to(tl.int64)
    table = tables + tl.load(task + 2) * table_width
    position = tl.load(task + 3)
    first_key = tl.load(task + 4)
    end = tl.load(task + 5)
    slot = tl.load(task + 6)

    token = tl.arange(0, ROWS) // SOME_HEADS
    head = tl.program_id(0) % HEAD_TILES * SOME_HEADS + tl.arange(0, ROWS) % SOME_HEADS
    is_row = (token < count) & (head < HEADS)
    latent_dim = tl.arange(0, LATENT_DIMS)[None, :]
    key_dim = tl.arange(0, KEY_DIMS)[None, :]
    q += ((first + token) * q_stride + head * Q_HEAD_STRIDE)[:, None]
    rotated_q += ((first + token) * rotated_stride + head * ROTATED_HEAD_STRIDE)[:, None]
    queries = tl.load(q + latent_dim, is_row[:, None] & (latent_dim < LATENT_SIZE), 0.0)
    rotated_queries = tl.load(rotated_q + key_dim, is_row[:, None] & (key_dim < KEY_SIZE), 0.0)
    last_key = tl.minimum(position + token, end - 1)[:, None]

    row_max = tl.full((ROWS,), NO_SCORE, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, LATENT_DIMS), tl.float32)
    for start in range(first_key, end, KEYS):
        key = start + tl.arange(0, KEYS)
        is_key = key < end  # what lies beyond may be NaN
        block = tl.load(table + key // BLOCK_SIZE, is_key, 0).to(tl.int64)
        cached = (cache + block * BLOCK_STRIDE + key % BLOCK_SIZE * (LATENT_SIZE + KEY_SIZE))[:, None]
        latents = tl.load(cached + latent_dim, is_key[:, None] & (latent_dim < LATENT_SIZE), 0.0)
        rotated_keys = tl.load(cached + LATENT_SIZE + key_dim, is_key[:, None] & (key_dim < KEY_SIZE), 0.0)
        scores = tl.dot(rotated_queries, tl.trans(rotated_keys), input_precision="ieee")
        scores = tl.dot(queries, tl.trans(latents), scores, input_precision="ieee") * scale
        scores = tl.where(key[None, :] <= last_key, scores, -math.inf)
        row_max, row_sum, acc = accumulate(scores, latents, row_max, row_sum, acc)

    TILE: tl.constexpr = ROWS // SOME_HEADS
    write_result(
        out, partials, partial_lse, row_max, row_sum, acc, first, slot, token, head, is_row, TILE, HEADS, LATENT_SIZE
    )


def latent_attention(
    q: Tensor, rotated_q: Tensor, cache: Tensor, batch: TokenBatch, scale: float, programs: int
) -> Tensor:
    """Runs latent attention. Long contexts are split until there is work for about `programs` programs."""
    tokens, heads, latent_size = q.shape
    key_size = rotated_q.shape[2]
    latent_dims = max(16, triton.next_power_of_2(latent_size))
    latent_bytes = latent_dims * q.itemsize
    rows = min(max(_QUERY_TILE_BYTES // latent_bytes, 16), 32)
    keys = min(max(_KEY_TILE_BYTES // latent_bytes, 16), 32)
    some_heads = min(heads, rows)
    head_tiles = triton.cdiv(heads, some_heads)
    work = worklist.for_layer(batch, rows // some_heads, keys, programs // head_tiles)

    out = q.new_empty((tokens, heads * latent_size))
    partials = Partials(work, rows // some_heads, heads, latent_size)
    _attend_to_latents[(len(work.tasks) * head_tiles,)](
        q,
        q.stride(0),
        rotated_q,
        rotated_q.stride(0),
        cache,
        batch.block_tables,
        batch.block_tables.stride(0),
        work.tasks,
        out,
        partials.values,
        partials.lse,
        scale * LOG2_E.value,
        Q_HEAD_STRIDE=head_stride(q),
        ROTATED_HEAD_STRIDE=head_stride(rotated_q),
        HEADS=heads,
        SOME_HEADS=some_heads,
        LATENT_SIZE=latent_size,
        KEY_SIZE=key_size,
        BLOCK_SIZE=cache.shape[1],
        BLOCK_STRIDE=cache.stride(0),
        ROWS=rows,
        KEYS=keys,
        LATENT_DIMS=latent_dims,
        KEY_DIMS=max(16, triton.next_power_of_2(key_size)),
        num_warps=8,
        num_stages=1 if q.dtype == torch.float32 else 5,
    )
    partials.merge_into(out)
    return out
