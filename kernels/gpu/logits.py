"""Kernels on rows of logits: biases and penalties, token masks, and log-probabilities."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.sampling import lanes_for, read
from tune.kernels.interface import LogitsEditBatch, TokenLogprobs

_BLOCK = tl.constexpr(1024)


@triton.jit
def _edit(
    logits: tl.tensor, rows: tl.tensor, ends: tl.tensor, token_ids: tl.tensor, edits: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Applies one row's edits."""
    index = tl.program_id(0)
    row = logits + tl.load(rows + index).to(tl.int64) * VOCAB
    end = tl.load(ends + index)
    for start in range(tl.load(ends + index - 1, index > 0, 0), end, _BLOCK):
        edit = start + tl.arange(0, _BLOCK)
        logit_ptrs = row + tl.load(token_ids + edit, edit < end, 0)
        inside = edit < end
        x = tl.load(logit_ptrs, inside, 0.0) + tl.load(edits + 3 * edit, inside, 0.0)
        divisor = tl.load(edits + 3 * edit + 1, inside, 1.0)
        penalty = tl.load(edits + 3 * edit + 2, inside, 0.0)
        tl.store(logit_ptrs, tl.where(x > 0, tl.div_rn(x, divisor), x * divisor) - penalty, inside)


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
    _edit[(num_rows,)](logits, edits.rows, edits.edit_ends, edits.token_ids, edits.edits, VOCAB=vocab_size)
    _mask[num_rows, triton.cdiv(vocab_size, _BLOCK.value)](
        logits, edits.rows, edits.mask_of, edits.masks, VOCAB=vocab_size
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
