"""The paged KV cache, and the kernel that rotates queries and keys and writes to it.

A layer's cache is [block, KV heads of keys and then of values, offset, head size]. It may hold more than 2³¹ values,
and other layers' memory may lie between its blocks.

A quantized cache is bytes, with room for a float32 scale for each key and each value. The keys or the values of one
block and head are stored as [offset, head size] codes and then [offset] scales, which keeps the codes aligned.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.device import Device
from tune.kernels.interface import CacheQuantization, CacheShape, HeadNorm, TokenBatch
from tune.kernels.quantized import rounding

_HEADS_PER_PROGRAM = 16
_SCALE_BYTES = tl.constexpr(4)
_INT8_MAX = tl.constexpr(rounding.INT8_MAX)
_FP8_MAX = tl.constexpr(rounding.FP8_MAX)
# A cache's dtype tells its quantization. FP8 is kept as plain bytes, since Triton has no e4m3 type before sm_89.
_CODE_DTYPES: dict[CacheQuantization, torch.dtype] = {"int8": torch.int8, "fp8": torch.uint8}

Cache = Tensor


def make_cache(shape: CacheShape, dtype: torch.dtype, device: Device, pages: Tensor | None) -> Cache:
    """Returns a cache in `pages`, which is uint8 [blocks, page bytes], or else in new memory."""
    width = shape.head_size
    if shape.quantization:
        dtype = _CODE_DTYPES[shape.quantization]
        width += _SCALE_BYTES.value
    sizes = (2 * shape.kv_heads, shape.block_size, width)
    if pages is None:
        return device.reserve((shape.num_blocks, *sizes), dtype)
    page_bytes = math.prod(sizes) * dtype.itemsize
    if pages.shape[1] != page_bytes:
        raise ValueError(f"a block of this cache takes {page_bytes} bytes, but its pages have {pages.shape[1]}")
    return torch.unflatten(pages.view(dtype), 1, sizes)


def blocks(cache: Cache) -> Tensor:
    """Returns a view of a cache as [block, KV head, ...]."""
    return cache.view(len(cache), 2, -1, *cache.shape[2:]).transpose(1, 2)


def shape_of(cache: Cache) -> CacheShape:
    num_blocks, heads, block_size, width = cache.shape
    quantization = next((name for name, dtype in _CODE_DTYPES.items() if dtype == cache.dtype), None)
    head_size = width - _SCALE_BYTES.value if quantization else width
    return CacheShape(num_blocks, block_size, heads // 2, head_size, quantization)


@triton.jit
def start_of(
    cache: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,  # indexes the cache's second dimension
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns the index in the cache at which a block's keys or values of one head begin."""
    WIDTH: tl.constexpr = HEAD_SIZE + _SCALE_BYTES if cache.dtype.element_ty.is_int() else HEAD_SIZE
    return block.to(tl.int64) * BLOCK_STRIDE + head * (BLOCK_SIZE * WIDTH)


@triton.jit
def locate(cache: tl.tensor, start: tl.tensor, offset: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """Returns pointers to keys or values."""
    return cache + start + offset * HEAD_SIZE


@triton.jit
def locate_scales(
    cache: tl.tensor, start: tl.tensor, offset: tl.tensor, HEAD_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Returns pointers to the scales of keys or values."""
    words = cache.to(tl.pointer_type(tl.float32))
    return words + (start + BLOCK_SIZE * HEAD_SIZE) // _SCALE_BYTES + offset


@triton.jit
def widen(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns the numbers that codes stand for. Every float type holds them exactly."""
    if codes.dtype == tl.int8:
        numbers = codes.to(tl.float32)
    else:
        # With a zero between its sign and its exponent, an e4m3 number is a float16 that is 256 times smaller.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        numbers = bits.to(tl.float16, bitcast=True) * 256
    return numbers.to(dtype)


@triton.jit
def _to_codes(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest code, and ties to even. Adding a large power of two rounds to its last place."""
    if dtype == tl.int8:
        codes = (x + 1.5 * 2**23).to(tl.int32, bitcast=True)
    else:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True)
        codes = tl.where(size < 2.0**-6, subnormal, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)
    return codes.to(dtype)  # the low byte


@triton.jit
def _quantize(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Rounds heads as quantized/rounding.py does. Returns the codes of their two halves, and their scales."""
    top = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True)
    scale = tl.div_rn(tl.maximum(top, 1e-30), 1.0 * (_INT8_MAX if dtype == tl.int8 else _FP8_MAX))
    scale += tl.sum(low * 0 + high * 0, 1, keep_dims=True)  # no code stands for NaN or infinity, so the scale must
    return _to_codes(tl.div_rn(low, scale), dtype), _to_codes(tl.div_rn(high, scale), dtype), scale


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
    BLOCK_STRIDE: tl.constexpr,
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

    tl.store(source, low, inside & (head < HEADS))
    tl.store(source + HALF, high, inside & (head < HEADS))

    block = tl.load(tables + tl.load(table_rows + token) * table_width + position // BLOCK_SIZE)
    start = start_of(cache, block, head - HEADS, 2 * HALF, BLOCK_SIZE, BLOCK_STRIDE)
    offset = position % BLOCK_SIZE
    if cache.dtype.element_ty.is_int():
        low, high, head_scale = _quantize(low, high, cache.dtype.element_ty)
        is_k_or_v = (head >= HEADS) & (head < HEADS + 2 * KV_HEADS)
        tl.store(locate_scales(cache, start, offset, 2 * HALF, BLOCK_SIZE), head_scale, is_k_or_v)
    slot = locate(cache, start, offset, 2 * HALF) + pair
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
        BLOCK_STRIDE=cache.stride(0),
        SOME_HEADS=_HEADS_PER_PROGRAM,
        PAIRS=triton.next_power_of_2(half),
        num_warps=8 if half > 128 else 4,
    )
    return qkv[:, : heads * shape.head_size]
