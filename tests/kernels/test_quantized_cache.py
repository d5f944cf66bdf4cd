"""The int8 and fp8 KV caches against the reference, at every native level and on Triton."""

import math

import pytest
import torch

from support.marks import slow
from support.ops import assert_close, attend, requests
from support.pretend_gpu import faithful_interpreter
from tune.engine.kv_cache.spec import CacheSpec, FullAttention
from tune.kernels.cpu import _native
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.device import CPU
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.interface import AttentionParams, CacheShape, HeadNorm, TokenBatch
from tune.kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend(torch.float32)
LEVELS = _native.runnable_levels()
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, about lanes that are masked
    pytest.mark.parametrize("kind", ["int8", "fp8"]),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with faithful_interpreter():
        yield


@pytest.fixture(params=[*LEVELS, "triton"])
def ops(request):
    if request.param == "triton":
        return TritonBackend(torch.float32, CPU, 24)
    return NativeBackend(torch.float32, request.param, 3)


def tolerance(ops):
    """Some levels round queries and weights to bfloat16."""
    return 1.5e-2 if ops.numerics in ("native amx", "native avx512_bf16", "native emulated") else 2e-5


def used_cache(ops, shape):
    """Returns a cache whose every scale and FP8 code is NaN, as an earlier owner may leave them."""
    cache = ops.cache(shape)
    ops.blocks(cache).view(torch.uint8).fill_(0xFF)
    return cache


def attend_in(ops, kind, qkv, rope, kv_heads, block_size, chunks):
    blocks = len(qkv) * -(-len(rope) // block_size)
    cache = used_cache(ops, CacheShape(blocks, block_size, kv_heads, rope.shape[1], kind))
    return attend(ops, qkv, rope, kv_heads, block_size, chunks, cache)


def batch_of(spans, tables):
    positions = [position for span in spans for position in span]
    rows = [row for row, span in enumerate(spans) for _ in span]
    return TokenBatch(torch.tensor(positions).int(), torch.tensor(rows).int(), tables)


def read_back(ops, kind, keys, values):
    """Each row is a request of one token, whose attention returns its value."""
    count, size = values.shape
    cache = used_cache(ops, CacheShape(count, 16, 1, size, kind))
    batch = batch_of([[0]] * count, torch.arange(count).int()[:, None])
    q = ops.rope_and_cache(torch.cat([torch.ones_like(keys), keys, values], 1), None, cache, batch)
    return ops.attention(q, cache, batch, 1.0)


def test_every_code_and_every_tie_is_rounded_as_torch_does(ops, kind):
    """A row's scale is a power of two, so that every backend returns its codes exactly."""
    dtype, top = (torch.int8, 127) if kind == "int8" else (torch.float8_e4m3fn, 448)
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    codes = codes[codes.abs() <= top].unique()
    ties = (codes[1:] + codes[:-1]) / 2
    rows = torch.stack([codes[1:], ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1])])
    rows = torch.cat([rows, torch.full((4, 256 - rows.shape[1]), -top)], 1)
    expected = rows.round() if kind == "int8" else rows.to(dtype).float()
    scales = torch.tensor([1, 2.0**-30, 2.0**20, 8])[:, None]
    assert torch.equal(read_back(ops, kind, torch.zeros_like(rows), rows * scales), expected * scales)


def test_zeros_stay_zeros_and_what_is_not_finite_does_not_become_a_number(ops, kind):
    keys, values = torch.zeros(2, 4, 16)
    values[1, 3] = math.nan
    values[2, 12] = math.inf
    keys[3, 5] = math.nan
    got = read_back(ops, kind, keys, values)
    assert not got[0].any() and got[1:].isnan().any(1).all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size"),
    [(3, 1, 64, 16), slow(2, 2, 16, 32), slow(14, 1, 80, 48), slow(2, 1, 256, 16)],
)
def test_attention_matches_the_reference(ops, kind, heads, kv_heads, head_size, block_size):
    """Each token has a size of its own, so a scale in the wrong place shows. The long request ends with a decode."""
    long = 21 if isinstance(ops, TritonBackend) else 261  # the interpreter takes its time over each token
    qkv, rope = requests([1, long, 9], heads, kv_heads, head_size)
    chunks = [1, long // 2, 7]
    qkv = [each * (0.2 + torch.rand(len(each), 1)) for each in qkv]
    got, expected = (attend_in(each, kind, qkv, rope, kv_heads, block_size, chunks) for each in (ops, REFERENCE))
    assert_close(got, expected, tolerance(ops))


@pytest.mark.parametrize("dtype", [torch.float16, slow(torch.bfloat16)], ids=str)
def test_16_bit_activations_keep_small_values_on_triton(kind, dtype):
    qkv, rope = requests([21], 2, 1, 32)
    qkv[0][:, -32:] *= 2e-4
    qkv = [qkv[0].to(dtype)]
    got = attend_in(TritonBackend(dtype, CPU, 24), kind, qkv, rope, 1, 16, [20])
    assert_close(got, attend_in(REFERENCE, kind, [qkv[0].float()], rope, 1, 16, [20]), 1.5e-2)


@pytest.mark.parametrize(
    "params",
    [
        AttentionParams(17, 2.0, torch.tensor([0.1, 0.01])),
        slow(AttentionParams(1)),
        slow(AttentionParams(is_causal=False)),
    ],
    ids=["cap and slopes", "window of 1", "encoder"],
)
def test_windows_caps_slopes_norms_and_encoders(ops, kind, params):
    """A chunk across two partitions, a decode, and a prompt's start. Nothing before a window is ever written."""
    starts = (255 if isinstance(ops, TritonBackend) else 225, 20, 0)
    lengths = (257 if isinstance(ops, TritonBackend) else 295, 21, 9)
    qkv, rope = requests(lengths, 2, 1, 16)
    norm = HeadNorm(torch.randn(2, 16), 0.1)
    tables = torch.randperm(3 * 21).view(3, -1).int()
    firsts = [max(start + 1 - params.window, 0) if params.window else 0 for start in starts]

    def run(each):
        cache = used_cache(each, CacheShape(tables.numel(), 16, 1, 16, kind))
        for spans in (list(map(range, firsts, lengths)), list(map(range, starts, lengths))):
            batch = batch_of(spans, tables)
            x = torch.cat([rows[span.start : span.stop] for rows, span in zip(qkv, spans, strict=True)])
            q = each.rope_and_cache(x, rope, cache, batch, norm)
        return each.attention(q, cache, batch, 0.3, params)

    assert_close(run(ops), run(REFERENCE), tolerance(ops))


@pytest.mark.parametrize("level", LEVELS)
def test_attention_is_the_same_for_any_chunks_blocks_and_threads(level, kind):
    qkv, rope = requests([530, 40], 3, 1, 32)
    whole = attend_in(NativeBackend(torch.bfloat16, level, 1), kind, qkv, rope, 1, 16, [530, 40])
    for threads, block_size, chunks in [(2, 16, [1, 1]), (3, 64, [7, 3]), (2, 32, [255, 17])]:
        ops = NativeBackend(torch.bfloat16, level, threads)
        assert torch.equal(attend_in(ops, kind, qkv, rope, 1, block_size, chunks), whole)


@pytest.mark.slow
def test_deterministic_attention_on_triton_does_not_depend_on_the_batch(kind):
    ops = TritonBackend(torch.bfloat16, CPU, 24, deterministic=True)
    qkv, rope = requests([70, 9], 3, 1, 32)
    qkv = [each.bfloat16() for each in qkv]
    assert torch.equal(attend_in(ops, kind, qkv, rope, 1, 48, [37, 4]), attend_in(ops, kind, qkv, rope, 1, 16, [70, 9]))


def test_the_view_of_blocks_carries_each_head_with_its_scales(ops, kind):
    """A cache of one head is given the second head of another, in other blocks."""
    block_size = 16 if isinstance(ops, TritonBackend) else 32  # two pages of the native kernels
    both, one = (used_cache(ops, CacheShape(2, block_size, kv_heads, 16, kind)) for kv_heads in (2, 1))
    tables = torch.tensor([[0, 1]]).int()
    batch = batch_of([range(19)], tables)
    q = ops.rope_and_cache(torch.randn(19, 6 * 16), None, both, batch)
    ops.blocks(one)[[1, 0], 0] = ops.blocks(both)[:, 1]
    got = ops.attention(q[:, 16:], one, batch_of([range(19)], tables.flip(1)), 0.25)
    assert torch.equal(got, ops.attention(q, both, batch, 0.25)[:, 16:])
    planned = CacheSpec(kind=FullAttention(), kv_heads=2, head_size=16, dtype=kind)
    assert ops.blocks(both)[0].nbytes == planned.page_bytes(block_size)
