"""Seeded sampling, one program for each row of logits. It sorts nothing, and a greedy row is read once."""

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
    token = start + tl.arange(0, LANES)
    return tl.load(row + token, token < VOCAB, -math.inf)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ x >> 13) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ x >> 16


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """As noise.gumbel."""
    bits = _scramble(_scramble(token.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _first_best(best: tl.tensor, starts: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), starts + tl.arange(0, LANES), 1 << 30))


@triton.jit
def _highest(row: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest logit, with infinity for NaN, and the first token that has it."""
    best, starts = tl.full((LANES,), -math.inf, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        x = tl.where(x == x, x, math.inf)
        best, starts = tl.maximum(best, x), tl.where(x > best, start, starts)
    return tl.max(best), _first_best(best, starts, LANES)


@triton.jit
def _around(
    row: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns how many logits lie above the pivot, the lowest of those, and the highest of the others."""
    count = tl.zeros((LANES,), tl.int32)
    above, below = tl.full((LANES,), math.inf, tl.float32), tl.full((LANES,), -math.inf, tl.float32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        count += (x > pivot).to(tl.int32)
        above = tl.where(x > pivot, tl.minimum(above, x), above)
        below = tl.where(x > pivot, below, tl.maximum(below, x))
    return tl.sum(count), tl.min(above), tl.max(below)


@triton.jit
def _kth_highest(row: tl.tensor, k: tl.tensor, top: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Bisects, and moves each bound on to the nearest logit. With fewer than k finite ones, returns the lowest."""
    _, low, _ = _around(row, -math.inf, VOCAB, LANES)
    high = top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        count, above, below = _around(row, tl.where((low < middle) & (middle < high), middle, low), VOCAB, LANES)
        low, high = tl.where(count >= k, above, low), tl.where(count == k, above, tl.where(count < k, below, high))
    return low


@triton.jit
def _masses(
    row: tl.tensor,
    floor: tl.tensor,
    pivot: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the weight of the logits from the floor up and of those above the pivot; and its two neighbours."""
    total, likelier = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    above, below = tl.full((LANES,), math.inf, tl.float32), tl.full((LANES,), -math.inf, tl.float32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        weight = tl.exp((x - top) * coldness)
        total += tl.where(x >= floor, weight, 0.0)
        likelier += tl.where(x > pivot, weight, 0.0)
        above = tl.where(x > pivot, tl.minimum(above, x), above)
        below = tl.where(x > pivot, below, tl.maximum(below, x))
    return tl.sum(total), tl.sum(likelier), tl.min(above), tl.max(below)


@triton.jit
def _race(
    row: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Returns the token with the highest noisy score, among those from the floor up."""
    best, starts = tl.full((LANES,), -math.inf, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        noisy = tl.where(x >= floor, (x - top) * coldness + _gumbel(key, start + tl.arange(0, LANES)), -math.inf)
        best, starts = tl.maximum(best, noisy), tl.where(noisy > best, start, starts)
    return _first_best(best, starts, LANES)


@triton.jit
def _floor(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Returns the lowest logit that passes min-p and top-k."""
    floor = tl.full((), _LOWEST, tl.float32)
    if min_p > 0:
        floor = tl.minimum(top + temperature * tl.log(min_p), top)
    if top_k > 0:
        floor = tl.maximum(floor, _kth_highest(row, top_k, top, VOCAB, LANES))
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
    draw = tl.program_id(0)
    row, temperature = logits + draw.to(tl.int64) * VOCAB, tl.load(temperatures + draw)
    top, token = _highest(row, VOCAB, LANES)
    if tl.abs(top) == math.inf:
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        coldness, key, top_p = 1 / temperature, tl.load(keys + draw), tl.load(top_ps + draw)
        floor = _floor(row, top, temperature, tl.load(min_ps + draw), tl.load(top_ks + draw), VOCAB, LANES)
        # The nucleus is all logits above some level. So if the winner lies outside, the nucleus lies above it.
        entry = floor
        while entry < math.inf:
            token = _race(row, entry, top, coldness, key, VOCAB, LANES)
            entry = tl.full((), math.inf, tl.float32)
            if top_p < 1:
                total, likelier, above, _below = _masses(row, floor, tl.load(row + token), top, coldness, VOCAB, LANES)
                entry = tl.where(likelier < top_p * total, math.inf, above)
    tl.store(out + draw, token)


def sample(logits: Tensor, s: SamplingBatch) -> Tensor:
    rows, vocab_size = logits.shape
    out, (lanes, warps) = logits.new_empty(rows, dtype=torch.int32), lanes_for(vocab_size)
    settings = (s.temperature, s.min_p, s.top_k, s.top_p, s.noise_keys)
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
    draw = tl.program_id(0)
    row, shares = logits + draw.to(tl.int64) * VOCAB, out + draw.to(tl.int64) * VOCAB
    temperature, top_p = tl.load(temperatures + draw), tl.load(top_ps + draw)
    top, likeliest = _highest(row, VOCAB, LANES)
    likeliest = tl.where(tl.abs(top) == math.inf, -1, likeliest)
    if likeliest < 0 or temperature == 0:
        for start in range(0, VOCAB, LANES):
            token = start + tl.arange(0, LANES)
            tl.store(shares + token, tl.where(token == likeliest, 1.0, 0.0), token < VOCAB)
    else:
        coldness = 1 / temperature
        floor = _floor(row, top, temperature, tl.load(min_ps + draw), tl.load(top_ks + draw), VOCAB, LANES)
        total = _masses(row, floor, top, top, coldness, VOCAB, LANES)[0]
        # Bisects for the lowest logit of the nucleus. `total` stays the weight from `floor` up.
        nucleus, high = top_p * total, tl.where(top_p < 1, top, floor)
        while floor < high:
            middle = tl.maximum(0.5 * floor + 0.5 * high, high - 16 * temperature)
            middle = tl.where((floor < middle) & (middle < high), middle, floor)
            _total, likelier, above, below = _masses(row, floor, middle, top, coldness, VOCAB, LANES)
            is_whole = likelier >= nucleus
            floor, high = tl.where(is_whole, above, floor), tl.where(is_whole, high, below)
            total = tl.where(is_whole, likelier, total)
        for start in range(0, VOCAB, LANES):
            x, token = read(row, start, VOCAB, LANES), start + tl.arange(0, LANES)
            tl.store(shares + token, tl.where(x >= floor, tl.exp((x - top) * coldness) / total, 0.0), token < VOCAB)


def probabilities(logits: Tensor, s: SamplingBatch) -> Tensor:
    rows, vocab_size = logits.shape
    out, (lanes, warps) = torch.empty_like(logits), lanes_for(vocab_size)
    _probabilities[(rows,)](logits, s.temperature, s.min_p, s.top_k, s.top_p, out, vocab_size, lanes, num_warps=warps)
    return out
