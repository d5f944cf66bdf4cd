"""Latent attention, sinks, wide heads and caches in shared pages, against the reference, under the interpreter."""

import math

import pytest
import torch

from support.marks import slow
from support.ops import assert_close, attend, requests
from tune.kernels.device import CPU
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.interface import AttentionParams, CacheShape, TokenBatch
from tune.kernels.reference import ReferenceBackend

ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
BLOCK = 16
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked


def batch_of(spans, tables):
    """`spans` has the range of each request's positions."""
    positions = torch.tensor([position for span in spans for position in span])
    rows = torch.tensor([row for row, span in enumerate(spans) for _ in span])
    return TokenBatch(positions.int(), rows.int(), tables)


def was_split(batch):
    return any(work.merges.any() for work in batch.derived.values())


def among_others(ops, blocks, page_bytes, first_block=0):
    """Returns a pool whose used blocks are NaN, and the view of it that one layer has."""
    pool = ops.pages(first_block + blocks, 128 + page_bytes + -page_bytes % 64)
    pool[first_block:] = 0xFF
    return pool, pool[:, 64 : 64 + page_bytes]


@pytest.mark.parametrize("quantization", [None, "int8", slow("fp8")])
def test_a_cache_in_shared_pages_holds_what_one_of_its_own_does(quantization):
    ops = TritonBackend(torch.float16, CPU, 4)
    shape = CacheShape(4, BLOCK, 2, 16, quantization)
    own = ops.cache(shape)
    own.view(torch.uint8).fill_(0xFF)
    pool, pages = among_others(ops, 4, own[0].nbytes)
    shared = ops.cache(shape, pages)
    qkv, rope = requests([20, 3], 4, 2, 16)
    results = []
    for cache in (own, shared):
        torch.manual_seed(0)
        results.append(attend(ops, [each.half() for each in qkv], rope, 2, BLOCK, [19, 3], cache))
    assert torch.equal(*results)
    assert torch.equal(ops.blocks(own).view(torch.uint8), ops.blocks(shared).view(torch.uint8))
    assert (pool[:, :64] == 0xFF).all() and (pool[:, -64:] == 0xFF).all()


def test_pages_of_another_size_are_refused():
    ops = TritonBackend(torch.float16, CPU, 4)
    with pytest.raises(ValueError, match="takes 1024 bytes, but its pages have 2048"):
        ops.cache(CacheShape(1, BLOCK, 1, 16), ops.pages(1, 2048))


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size", "window"),
    [(torch.float16, 3, 1, 16, 0), (torch.float16, 2, 1, 16, 270), slow(torch.bfloat16, 16, 2, 512, 0)],
    ids=str,
)
def test_a_sink_counts_once_in_a_split_context(dtype, heads, kv_heads, head_size, window):
    spans = [range(400, 401), range(5)]
    tables = torch.randperm(2 * 26).view(2, -1).int()
    earlier, batch = batch_of([range(400)], tables), batch_of(spans, tables)
    qkv = torch.randn(406, (heads + 2 * kv_heads) * head_size).to(dtype)
    params = AttentionParams(window, sinks=torch.linspace(7, 0, heads))
    reference = ReferenceBackend(dtype)
    shape = CacheShape(tables.numel(), BLOCK, kv_heads, head_size)
    theirs = reference.cache(shape)
    reference.rope_and_cache(qkv[:400].float(), None, theirs, earlier)
    ops = TritonBackend(dtype, CPU, 8)
    ours = ops.cache(shape)
    ops.blocks(ours).copy_(reference.blocks(theirs))

    def run(each, cache, x):
        return each.attention(each.rope_and_cache(x, None, cache, batch), cache, batch, head_size**-0.5, params)

    got, expected = run(ops, ours, qkv[400:].clone()), run(reference, theirs, qkv[400:].float())
    assert was_split(batch)
    for token in range(6):
        assert_close(got[token], expected[token], ROUNDING[dtype])


def attend_to_latents(ops, latents, queries, latent_size, steps, first_block=0):
    """Caches whole requests, and runs `steps` of their tokens. Returns the results in order, and the last batch."""
    requests, length, width = latents.shape
    tables = first_block + torch.randperm(requests * math.ceil(length / BLOCK)).view(requests, -1).int()
    _, pages = among_others(ops, tables.numel(), BLOCK * width * ops.dtype.itemsize, first_block)
    cache = pages.view(ops.dtype).unflatten(1, (BLOCK, width))
    whole = batch_of([range(max(span.stop for span in spans)) for spans in zip(*steps, strict=True)], tables)
    ops.cache_latents(latents[whole.table_rows, whole.positions].to(ops.activation_dtype), cache, whole)
    results = {}
    for spans in steps:
        batch = batch_of(spans, tables)
        q = queries[batch.table_rows, batch.positions].to(ops.activation_dtype)
        out = ops.latent_attention(q[:, :, :latent_size], q[:, :, latent_size:], cache, batch, width**-0.5)
        results |= zip(zip(batch.table_rows.tolist(), batch.positions.tolist(), strict=True), out, strict=True)
    return torch.stack([results[token] for token in sorted(results)]), batch


@pytest.mark.parametrize(
    ("dtype", "heads", "latent_size", "key_size", "first_block"),
    [
        (torch.float16, 3, 32, 16, (1 << 33) // 1664),
        slow(torch.float32, 5, 24, 8, 0),
        slow(torch.bfloat16, 40, 512, 64, 0),
        slow(torch.float32, 16, 512, 64, 0),
    ],
    ids=str,
)
def test_latent_attention_matches_the_reference(dtype, heads, latent_size, key_size, first_block):
    latents = torch.randn(2, 301, latent_size + key_size).to(dtype)
    queries = (2 * torch.randn(2, 301, heads, latent_size + key_size)).to(dtype)
    steps = [[range(300, 301), range(11, 18)]]
    got, batch = attend_to_latents(TritonBackend(dtype, CPU, 8), latents, queries, latent_size, steps, first_block)
    expected, _ = attend_to_latents(ReferenceBackend(dtype), latents, queries, latent_size, steps)
    assert was_split(batch)
    assert_close(got, expected, ROUNDING[dtype])


def test_deterministic_latent_attention_does_not_depend_on_the_batch():
    ops = TritonBackend(torch.float32, CPU, 24, deterministic=True)
    latents, queries = torch.randn(2, 290, 48), torch.randn(2, 290, 3, 48)
    together, _ = attend_to_latents(ops, latents, queries, 32, [[range(286, 290), range(5)]])
    steps = [[range(286, 289), range(1)], [range(289, 290), range(1, 5)]]
    assert torch.equal(attend_to_latents(ops, latents, queries, 32, steps)[0], together)
