"""Inputs and comparisons that the tests of every backend's ops share."""

from collections import Counter

import numpy as np
import torch

from tune.kernels import noise
from tune.kernels.interface import CacheShape, PenaltyBatch, TokenBatch


def noise_key(seed, choice, position):
    return int(noise.noise_keys(np.array([noise.stream_key(seed, choice)], np.uint64), np.array([position]))[0])


def assert_close(got, expected, tolerance):
    assert got.shape == expected.shape
    assert (got - expected).abs().max() <= tolerance * expected.abs().max()


def attend(ops, qkv, rope, kv_heads, block_size, chunks, cache=None):
    """Runs requests through a cache with shuffled blocks, `chunks[i]` tokens of request i at a time."""
    width = -(-len(rope) // block_size)
    tables = torch.randperm(len(qkv) * width).view(-1, width).int()
    if cache is None:
        cache = ops.cache(CacheShape(tables.numel(), block_size, kv_heads, rope.shape[1]))
    outputs, done = [[] for _ in qkv], [0] * len(qkv)
    while live := [i for i in range(len(qkv)) if done[i] < len(qkv[i])]:
        spans = [torch.arange(done[i], min(done[i] + chunks[i], len(qkv[i]))) for i in live]
        rows = torch.cat([torch.full_like(span, i) for i, span in zip(live, spans, strict=True)])
        batch = TokenBatch(torch.cat(spans).int(), rows.int(), tables)
        x = torch.cat([qkv[i][span] for i, span in zip(live, spans, strict=True)])
        out = ops.attention(ops.rope_and_cache(x, rope, cache, batch), cache, batch, rope.shape[1] ** -0.5)
        for i, part in zip(live, out.split([len(span) for span in spans]), strict=True):
            outputs[i].append(part)
            done[i] += len(part)
    return torch.cat([part for parts in outputs for part in parts])


def requests(lengths, heads, kv_heads, head_size):
    angles = torch.rand(max(lengths), head_size // 2) * 6.3
    qkv = [1.5 * torch.randn(length, (heads + 2 * kv_heads) * head_size) for length in lengths]
    return qkv, torch.cat([angles.cos(), angles.sin()], 1)


def check_penalties(ops):
    """Holds a backend's penalties against counts that are made in Python."""
    logits, histories = 3 * torch.randn(5, 1100), torch.randint(1100, (4, 2500)).int()
    logits[4, :500] = -torch.inf
    cases = [(4, 1, 1200, 2500, (1.3, 0.25, -0.5)), (0, 3, 9, 9, (0.5, 1, 1)), (2, 1, 0, 70, (1, -2, 0))]
    expected = logits.clone()
    for row, history, prompt_len, length, (repetition, frequency, presence) in cases:
        tokens = histories[history, :length].tolist()
        for token in set(tokens):
            expected[row, token] *= 1 / repetition if expected[row, token] > 0 else repetition
        for token, count in Counter(tokens[prompt_len:]).items():
            expected[row, token] -= presence + frequency * count
    rows, history_of, prompt_lens, lengths, strengths = map(torch.tensor, zip(*cases, strict=True))
    batch = PenaltyBatch(
        rows=rows.int(),
        history_of=history_of.int(),
        prompt_lens=prompt_lens.int(),
        lengths=lengths.int(),
        strengths=strengths,
        histories=histories,
    )
    ops.penalise(logits, batch)
    torch.testing.assert_close(logits, expected)
