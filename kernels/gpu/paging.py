"""The paged KV cache, and the kernel that rotates queries and keys and writes to it.

A layer's cache is [block, KV heads of keys and then of values, offset, head size]. It may hold more than 2³¹ values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.device import Device
from tune.kernels.interface import CacheShape, HeadNorm, TokenBatch

_HEADS_PER_PROGRAM = 16

Cache = Tensor


def sizes(shape: CacheShape) -> tuple[int, int, int, int]:
    """Returns the dimensions of a cache's tensor."""
    return shape.num_blocks, 2 * shape.kv_heads, shape.block_size, shape.head_size


def reserve(shape: CacheShape, dtype: torch.dtype, device: Device) -> Cache:
    return device.reserve(sizes(shape), dtype)


def blocks(cache: Cache) -> Tensor:
    """Returns a view of a cache as [block, KV head, ...]."""
    return cache.view(len(cache), 2, -1, *cache.shape[2:]).transpose(1, 2)


def shape_of(cache: Tensor) -> CacheShape:
    return CacheShape(len(cache), cache.shape[2], cache.shape[1] // 2, cache.shape[3])


@triton.jit(do_not_specialize=["table_width"])
def _rope_and_cache(
    qkv: tl.tensor,
    rope: tl.tensor,
    rope_rows: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Handles some heads of one token. `low` and `high` are the two halves of a head, which rope pairs."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + pair
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)

    position = tl.load(positions + token)
    is_q_or_k = head < HEADS + KV_HEADS
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        gain = gains + tl.where(head < HEADS, 0, 2 * HALF) + pair
        low = tl.where(is_q_or_k, low * scale * tl.load(gain, inside, 0.0), low)
        high = tl.where(is_q_or_k, high * scale * tl.load(gain + HALF, inside, 0.0), high)
    if rope is not None:
        row = position if rope_rows is None else tl.load(rope_rows + token)
        angles = rope + row * (2 * HALF) + pair
        cos = tl.load(angles, pair < HALF, 0.0)
        sin = tl.load(angles + HALF, pair < HALF, 0.0)
        low, high = tl.where(is_q_or_k, low * cos - high * sin, low), tl.where(is_q_or_k, high * cos + low * sin, high)

    block = tl.load(tables + tl.load(table_rows + token) * table_width + position // BLOCK_SIZE).to(tl.int64)
    slot = cache + ((block * (2 * KV_HEADS) + head - HEADS) * BLOCK_SIZE + position % BLOCK_SIZE) * (2 * HALF) + pair
    tl.store(source, low, inside & (head < HEADS))
    tl.store(source + HALF, high, inside & (head < HEADS))
    tl.store(slot, low, inside & (head >= HEADS))
    tl.store(slot + HALF, high, inside & (head >= HEADS))


def rope_and_cache(qkv: Tensor, rope: Tensor | None, cache: Tensor, batch: TokenBatch, norm: HeadNorm | None) -> Tensor:
    """Rotates the queries in place and returns them, and writes the keys and values to the cache."""
    shape = shape_of(cache)
    tables = batch.block_tables
    all_heads = qkv.shape[1] // shape.head_size
    half = shape.head_size // 2
    heads = all_heads - 2 * shape.kv_heads
    gains, eps = (norm.gains, norm.eps) if norm else (None, 0.0)
    _rope_and_cache[len(qkv), triton.cdiv(all_heads, _HEADS_PER_PROGRAM)](
        qkv,
        rope,
        batch.rope_rows,
        gains,
        cache,
        batch.positions,
        batch.table_rows,
        tables,
        tables.stride(0),
        eps,
        HEADS=heads,
        KV_HEADS=shape.kv_heads,
        HALF=half,
        BLOCK_SIZE=shape.block_size,
        SOME_HEADS=_HEADS_PER_PROGRAM,
        PAIRS=triton.next_power_of_2(half),
    )
    return qkv[:, : heads * shape.head_size]
