"""Latent attention: the reference against a plain formula, and each native level against the reference."""

import math

import pytest
import torch

from support.marks import slow, slow_except
from support.ops import assert_close
from tune.kernels.cpu import _native
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.interface import NoKernel, TokenBatch
from tune.kernels.reference import ReferenceBackend

LEVELS = _native.runnable_levels()
SCALE = 0.2


@pytest.fixture(params=slow_except(LEVELS, LEVELS[:1]))
def level(request):
    torch.manual_seed(0)
    return request.param


def run(ops, texts, latent_size, chunks, block_size=16, captures=False):
    """Runs requests through a cache of NaN whose shuffled blocks lie apart, `chunks[i]` tokens of request i at a time.

    A text is [tokens, 1 + heads, width]: what is cached of each token, and then its queries.
    """
    width = texts[0].shape[2]
    tables = torch.randperm(len(texts) * math.ceil(max(map(len, texts)) / block_size)).view(len(texts), -1).int()
    block_bytes = block_size * width * ops.dtype.itemsize
    pages = ops.pages(tables.numel(), block_bytes + 64).fill_(0xFF)
    cache = pages[:, :block_bytes].view(ops.dtype).unflatten(1, (block_size, width))
    x = torch.zeros(sum(chunks), *texts[0].shape[1:])
    positions, table_rows = torch.zeros(2, len(x), dtype=torch.int32)

    def step(rows):
        batch = TokenBatch(positions[:rows], table_rows[:rows], tables)
        ops.cache_latents(x[:rows, 0], cache, batch)
        return ops.latent_attention(x[:rows, 1:, :latent_size], x[:rows, 1:, latent_size:], cache, batch, SCALE)

    if captures:
        step = ops.capture(step, len(x))
    outputs = [[] for _ in texts]
    while tokens := [
        (row, position)
        for row, text in enumerate(texts)
        for position in range(len(outputs[row]), min(len(outputs[row]) + chunks[row], len(text)))
    ]:
        rows = len(tokens)
        table_rows[:rows], positions[:rows] = torch.tensor(tokens).T
        x[:rows] = torch.stack([texts[row][position] for row, position in tokens])
        for (row, _), out in zip(tokens, step(rows)[:rows].clone(), strict=True):
            outputs[row].append(out)
    return torch.stack([out for own in outputs for out in own])


def test_the_reference_weighs_the_latents_by_the_softmax_of_their_scores():
    text = torch.randn(21, 1 + 3, 12)
    scores = torch.einsum("thd,sd->hts", text[:, 1:], text[:, 0]) * SCALE
    weights = scores.masked_fill(torch.ones(21, 21).triu(1).bool(), -math.inf).softmax(2)
    expected = torch.einsum("hts,sd->thd", weights, text[:, 0, :8]).flatten(1)
    assert_close(run(ReferenceBackend(torch.float32), [text], 8, [5]), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "latent_size", "key_size"), [(4, 32, 16), (3, 13, 2), slow(16, 512, 64)])
def test_a_native_level_matches_the_reference(level, dtype, heads, latent_size, key_size):
    texts = [torch.randn(length, 1 + heads, latent_size + key_size) for length in (1, 301, 20)]
    got, expected = (
        run(ops, texts, latent_size, [1, 150, 7]) for ops in (NativeBackend(dtype, level, 2), ReferenceBackend(dtype))
    )
    assert_close(got, expected, 2e-5)


def test_chunks_blocks_threads_and_capture_change_no_bit(level):
    texts = [torch.randn(length, 1 + 3, 24) for length in (610, 40)]
    whole = run(NativeBackend(torch.bfloat16, level, 1), texts, 16, [610, 40])
    for threads, block_size, chunks in [(2, 16, [1, 1]), (3, 64, [7, 3]), (1, 32, [255, 17])]:
        assert torch.equal(
            run(NativeBackend(torch.bfloat16, level, threads), texts, 16, chunks, block_size, True), whole
        )


def test_a_nan_in_a_rotated_key_reaches_the_tokens_that_see_it(level):
    text = torch.randn(5, 1 + 2, 24)
    text[3, 0, -1] = math.nan
    got = run(NativeBackend(torch.float32, level, 1), [text], 16, [5])
    assert got[:3].isfinite().all() and got[3:].isnan().all()


def test_a_latent_that_is_too_wide_is_refused():
    with pytest.raises(NoKernel, match="got 1088"):
        run(NativeBackend(torch.float32, "portable", 1), [torch.zeros(1, 2, 1088)], 1024, [1])
