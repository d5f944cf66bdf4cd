"""Seeded sampling, with one program for each row of logits.

It sorts nothing: each filter comes down to a floor, the lowest logit that passes, which is found by passes over the
row. A greedy row is read once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.interface import SamplingBatch

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest finite float32


def lanes_for(vocab_size: int) -> tuple[int, int]:
    """Returns how many logits a program reads at a time, and its warps."""
    lanes = min(max(triton.next_power_of_2(vocab_size), 256), 4096)
    return lanes, lanes // 256


@triton.jit
def read(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Loads LANES logits of a row, with minus infinity beyond its end."""
    token = start + tl.arange(0, LANES)
    return tl.load(row + token, token < VOCAB, -math.inf)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ x >> 13) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ x >> 16


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Returns the same noise as `noise.gumbel`."""
    bits = _scramble(_scramble(token.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _first_best(best: tl.tensor, starts: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Returns the lowest token id with the highest value, given each lane's best and the block that it came from."""
    return tl.min(tl.where(best == tl.max(best), starts + tl.arange(0, LANES), 1 << 30))


@triton.jit
def _highest(row: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest logit, with infinity for NaN, and the first token that has it."""
    best = tl.full((LANES,), -math.inf, tl.float32)
    starts = tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        x = tl.where(x == x, x, math.inf)
        best, starts = tl.maximum(best, x), tl.where(x > best, start, starts)
    return tl.max(best), _first_best(best, starts, LANES)


@triton.jit
def _partition(
    row: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns how many logits lie above the pivot, the lowest of those, and the highest of the others."""
    count = tl.zeros((LANES,), tl.int32)
    above = tl.full((LANES,), math.inf, tl.float32)
    below = tl.full((LANES,), -math.inf, tl.float32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        count += (x > pivot).to(tl.int32)
        above = tl.where(x > pivot, tl.minimum(above, x), above)
        below = tl.where(x > pivot, below, tl.maximum(below, x))
    return tl.sum(count), tl.min(above), tl.max(below)


@triton.jit
def _kth_highest(
    row: tl.tensor, k: tl.tensor, max_logit: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Returns the k-th highest logit, or the lowest finite one if there are fewer than k.

    It bisects, and moves each bound on to the nearest logit.
    """
    _, low, _ = _partition(row, -math.inf, VOCAB, LANES)
    high = max_logit
    while low < high:
        middle = 0.5 * low + 0.5 * high
        count, above, below = _partition(row, tl.where((low < middle) & (middle < high), middle, low), VOCAB, LANES)
        low, high = tl.where(count >= k, above, low), tl.where(count == k, above, tl.where(count < k, below, high))
    return low


@triton.jit
def _masses(
    row: tl.tensor,
    floor: tl.tensor,
    pivot: tl.tensor,
    max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the unnormalised probability of the logits from the floor up, and of those above the pivot.

    It also returns the lowest logit above the pivot, and the highest of the others.
    """
    total = tl.zeros((LANES,), tl.float32)
    likelier = tl.zeros((LANES,), tl.float32)
    above = tl.full((LANES,), math.inf, tl.float32)
    below = tl.full((LANES,), -math.inf, tl.float32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        weight = tl.exp((x - max_logit) * inverse_temperature)
        total += tl.where(x >= floor, weight, 0.0)
        likelier += tl.where(x > pivot, weight, 0.0)
        above = tl.where(x > pivot, tl.minimum(above, x), above)
        below = tl.where(x > pivot, below, tl.maximum(below, x))
    return tl.sum(total), tl.sum(likelier), tl.min(above), tl.max(below)


@triton.jit
def _gumbel_max(
    row: tl.tensor,
    floor: tl.tensor,
    max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Returns the token with the highest noisy score, among those from the floor up."""
    best = tl.full((LANES,), -math.inf, tl.float32)
    starts = tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        noisy = tl.where(
            x >= floor, (x - max_logit) * inverse_temperature + _gumbel(key, start + tl.arange(0, LANES)), -math.inf
        )
        best, starts = tl.maximum(best, noisy), tl.where(noisy > best, start, starts)
    return _first_best(best, starts, LANES)


@triton.jit
def _floor(
    row: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Returns the lowest logit that passes min-p and top-k."""
    floor = tl.full((), _LOWEST, tl.float32)
    if min_p > 0:
        floor = tl.minimum(max_logit + temperature * tl.log(min_p), max_logit)
    if top_k > 0:
        floor = tl.maximum(floor, _kth_highest(row, top_k, max_logit, VOCAB, LANES))
    return floor


@triton.jit
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    temperature = tl.load(temperatures + index)
    max_logit, token = _highest(row, VOCAB, LANES)
    if tl.abs(max_logit) == math.inf:
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        inverse_temperature = 1 / temperature
        key = tl.load(keys + index)
        top_p = tl.load(top_ps + index)
        floor = _floor(row, max_logit, temperature, tl.load(min_ps + index), tl.load(top_ks + index), VOCAB, LANES)
        # Top-p by rejection. The nucleus is all logits above some value, so if the sampled token lies outside of it,
        # the nucleus lies above that token. Sample again from there up, with the same noise.
        threshold = floor
        while threshold < math.inf:
            token = _gumbel_max(row, threshold, max_logit, inverse_temperature, key, VOCAB, LANES)
            threshold = tl.full((), math.inf, tl.float32)
            if top_p < 1:
                total, likelier, above, _below = _masses(
                    row, floor, tl.load(row + token), max_logit, inverse_temperature, VOCAB, LANES
                )
                threshold = tl.where(likelier < top_p * total, math.inf, above)
    tl.store(out + index, token)


def sample(logits: Tensor, sampling: SamplingBatch) -> Tensor:
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    lanes, warps = lanes_for(vocab_size)
    settings = (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, sampling.noise_keys)
    _sample[(rows,)](logits, *settings, out, vocab_size, lanes, num_warps=warps)
    return out


@triton.jit
def _probabilities(
    logits: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    probs = out + index.to(tl.int64) * VOCAB
    temperature = tl.load(temperatures + index)
    top_p = tl.load(top_ps + index)
    max_logit, likeliest = _highest(row, VOCAB, LANES)
    likeliest = tl.where(tl.abs(max_logit) == math.inf, -1, likeliest)
    if likeliest < 0 or temperature == 0:
        for start in range(0, VOCAB, LANES):
            token = start + tl.arange(0, LANES)
            tl.store(probs + token, tl.where(token == likeliest, 1.0, 0.0), token < VOCAB)
    else:
        inverse_temperature = 1 / temperature
        floor = _floor(row, max_logit, temperature, tl.load(min_ps + index), tl.load(top_ks + index), VOCAB, LANES)
        total = _masses(row, floor, max_logit, max_logit, inverse_temperature, VOCAB, LANES)[0]
        # Bisects for the lowest logit of the nucleus. `total` stays the weight from `floor` up.
        nucleus = top_p * total
        high = tl.where(top_p < 1, max_logit, floor)
        while floor < high:
            middle = tl.maximum(0.5 * floor + 0.5 * high, high - 16 * temperature)
            middle = tl.where((floor < middle) & (middle < high), middle, floor)
            _total, likelier, above, below = _masses(row, floor, middle, max_logit, inverse_temperature, VOCAB, LANES)
            is_whole = likelier >= nucleus
            floor = tl.where(is_whole, above, floor)
            high = tl.where(is_whole, high, below)
            total = tl.where(is_whole, likelier, total)
        for start in range(0, VOCAB, LANES):
            x = read(row, start, VOCAB, LANES)
            token = start + tl.arange(0, LANES)
            tl.store(
                probs + token,
                tl.where(x >= floor, tl.exp((x - max_logit) * inverse_temperature) / total, 0.0),
                token < VOCAB,
            )


def probabilities(logits: Tensor, sampling: SamplingBatch) -> Tensor:
    rows, vocab_size = logits.shape
    out = torch.empty_like(logits)
    lanes, warps = lanes_for(vocab_size)
    _probabilities[(rows,)](
        logits,
        sampling.temperature,
        sampling.min_p,
        sampling.top_k,
        sampling.top_p,
        out,
        VOCAB=vocab_size,
        LANES=lanes,
        num_warps=warps,
    )
    return out
