"""Kernels on rows of logits: biases and penalties, token masks, and log-probabilities."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.sampling import lanes_for, read
from tune.kernels.interface import LogitsEditBatch, PenaltyBatch, TokenLogprobs

_BLOCK = tl.constexpr(1024)


@triton.jit
def _edit(
    logits: tl.tensor, rows: tl.tensor, ends: tl.tensor, token_ids: tl.tensor, biases: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Applies one row's edits."""
    index = tl.program_id(0)
    row = logits + tl.load(rows + index).to(tl.int64) * VOCAB
    end = tl.load(ends + index)
    for start in range(tl.load(ends + index - 1, index > 0, 0), end, _BLOCK):
        edit = start + tl.arange(0, _BLOCK)
        logit_ptrs = row + tl.load(token_ids + edit, edit < end, 0)
        inside = edit < end
        tl.store(logit_ptrs, tl.load(logit_ptrs, inside, 0.0) + tl.load(biases + edit, inside, 0.0), inside)


@triton.jit
def _mask(logits: tl.tensor, rows: tl.tensor, mask_of: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr) -> None:
    """Sets the logits that a row's mask forbids to minus infinity, for one block of tokens."""
    index = tl.program_id(0)
    token = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    mask = tl.load(mask_of + index)
    word = tl.load(masks + mask * ((VOCAB + 31) // 32) + token // 32, (token < VOCAB) & (mask >= 0), -1)
    tl.store(logits + tl.load(rows + index).to(tl.int64) * VOCAB + token, -math.inf, word >> token % 32 & 1 == 0)


def edit_logits(logits: Tensor, edits: LogitsEditBatch) -> None:
    num_rows = len(edits.rows)
    vocab_size = logits.shape[1]
    _edit[(num_rows,)](logits, edits.rows, edits.edit_ends, edits.token_ids, edits.biases, VOCAB=vocab_size)
    _mask[num_rows, triton.cdiv(vocab_size, _BLOCK.value)](
        logits, edits.rows, edits.mask_of, edits.masks, VOCAB=vocab_size
    )


@triton.jit
def _count(
    tallies: tl.tensor,
    histories: tl.tensor,
    history_of: tl.tensor,
    prompt_lens: tl.tensor,
    lengths: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """Tallies one row's history. A token's lowest bit says that it is in the prompt, and the others count it after."""
    index = tl.program_id(0)
    history = histories + tl.load(history_of + index).to(tl.int64) * WIDTH
    prompt_len = tl.load(prompt_lens + index)
    length = tl.load(lengths + index)
    for start in range(0, length, _BLOCK):
        position = start + tl.arange(0, _BLOCK)
        inside = position < length
        tally_ptrs = tallies + index.to(tl.int64) * VOCAB + tl.load(history + position, inside, 0)
        tl.atomic_or(tally_ptrs, 1, inside & (position < prompt_len), sem="relaxed")
        tl.atomic_add(tally_ptrs, 2, inside & (position >= prompt_len), sem="relaxed")


@triton.jit
def _penalise(
    logits: tl.tensor, rows: tl.tensor, tallies: tl.tensor, strengths: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Applies a row's penalties to one block of tokens."""
    index = tl.program_id(0)
    token = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    tally = tl.load(tallies + index.to(tl.int64) * VOCAB + token, token < VOCAB, 0)
    logit_ptrs = logits + tl.load(rows + index).to(tl.int64) * VOCAB + token
    x = tl.load(logit_ptrs, tally > 0, 0.0)
    repetition = tl.load(strengths + 3 * index)
    penalty = tl.load(strengths + 3 * index + 2) + tl.load(strengths + 3 * index + 1) * (tally >> 1).to(tl.float32)
    x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    tl.store(logit_ptrs, x - tl.where(tally > 1, penalty, 0.0), tally > 0)


def penalise(logits: Tensor, penalties: PenaltyBatch) -> None:
    num_rows = len(penalties.rows)
    vocab_size = logits.shape[1]
    tallies = penalties.rows.new_zeros(num_rows, vocab_size)
    _count[(num_rows,)](
        tallies,
        penalties.histories,
        penalties.history_of,
        penalties.prompt_lens,
        penalties.lengths,
        WIDTH=penalties.histories.shape[1],
        VOCAB=vocab_size,
    )
    _penalise[num_rows, triton.cdiv(vocab_size, _BLOCK.value)](
        logits, penalties.rows, tallies, penalties.strengths, VOCAB=vocab_size
    )


@triton.jit
def _normalise(
    logits: tl.tensor,
    targets: tl.tensor,
    log_totals: tl.tensor,
    ranks: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Computes one row's log-sum-exp, and the rank of its target."""
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    target = tl.load(row + tl.load(targets + index))
    maxima = tl.full((LANES,), -math.inf, tl.float32)
    likelier = tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        maxima = tl.maximum(maxima, x)
        likelier = likelier + (x > target).to(tl.int32)
    row_max = tl.max(maxima)
    total = tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCAB, LANES):
        total += tl.exp(read(row, start, VOCAB, LANES) - row_max)
    tl.store(log_totals + index, row_max + tl.log(tl.sum(total)))
    tl.store(ranks + index, 1 + tl.sum(likelier))


def score(logits: Tensor, rows: Tensor, targets: Tensor, count: int) -> TokenLogprobs:
    logits = logits.index_select(0, rows)
    lanes, warps = lanes_for(logits.shape[1])
    log_totals = logits.new_empty((len(rows), 1))
    ranks = torch.empty_like(rows)
    _normalise[(len(rows),)](logits, targets, log_totals, ranks, VOCAB=logits.shape[1], LANES=lanes, num_warps=warps)
    ids = torch.cat([targets[:, None].long(), logits.topk(count).indices], 1)
    return TokenLogprobs(ids.int(), logits.gather(1, ids) - log_totals, ranks)
