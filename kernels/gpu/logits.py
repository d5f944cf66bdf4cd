"""Steering and scoring rows of logits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.sampling import lanes_for, read
from tune.kernels.interface import LogitsEditBatch, Scores

_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _edit(
    logits: tl.tensor, rows: tl.tensor, ends: tl.tensor, token_ids: tl.tensor, edits: tl.tensor, VOCAB: tl.constexpr
) -> None:
    steered = tl.program_id(0)
    row, end = logits + tl.load(rows + steered).to(tl.int64) * VOCAB, tl.load(ends + steered)
    for start in range(tl.load(ends + steered - 1, steered > 0, 0), end, _AT_ONCE):
        edit = start + tl.arange(0, _AT_ONCE)
        at, inside = row + tl.load(token_ids + edit, edit < end, 0), edit < end
        x = tl.load(at, inside, 0.0) + tl.load(edits + 3 * edit, inside, 0.0)
        divisor, penalty = tl.load(edits + 3 * edit + 1, inside, 1.0), tl.load(edits + 3 * edit + 2, inside, 0.0)
        tl.store(at, tl.where(x > 0, tl.div_rn(x, divisor), x * divisor) - penalty, inside)


@triton.jit
def _mask(logits: tl.tensor, rows: tl.tensor, mask_of: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr) -> None:
    steered, token = tl.program_id(0), tl.program_id(1) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    mask = tl.load(mask_of + steered)
    word = tl.load(masks + mask * ((VOCAB + 31) // 32) + token // 32, (token < VOCAB) & (mask >= 0), -1)
    tl.store(logits + tl.load(rows + steered).to(tl.int64) * VOCAB + token, -math.inf, word >> token % 32 & 1 == 0)


def steer(logits: Tensor, s: LogitsEditBatch) -> None:
    steered, vocab_size = len(s.rows), logits.shape[1]
    _edit[(steered,)](logits, s.rows, s.edit_ends, s.token_ids, s.edits, vocab_size)
    _mask[steered, triton.cdiv(vocab_size, _AT_ONCE.value)](logits, s.rows, s.mask_of, s.masks, vocab_size)


@triton.jit
def _normalise(
    logits: tl.tensor,
    targets: tl.tensor,
    log_totals: tl.tensor,
    ranks: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    scored = tl.program_id(0)
    row = logits + scored.to(tl.int64) * VOCAB
    target = tl.load(row + tl.load(targets + scored))
    tops, likelier = tl.full((LANES,), -math.inf, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        x = read(row, start, VOCAB, LANES)
        tops, likelier = tl.maximum(tops, x), likelier + (x > target).to(tl.int32)
    top, total = tl.max(tops), tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCAB, LANES):
        total += tl.exp(read(row, start, VOCAB, LANES) - top)
    tl.store(log_totals + scored, top + tl.log(tl.sum(total)))
    tl.store(ranks + scored, 1 + tl.sum(likelier))


def score(logits: Tensor, rows: Tensor, targets: Tensor, count: int) -> Scores:
    logits, (lanes, warps) = logits.index_select(0, rows), lanes_for(logits.shape[1])
    log_totals, ranks = logits.new_empty((len(rows), 1)), torch.empty_like(rows)
    _normalise[(len(rows),)](logits, targets, log_totals, ranks, logits.shape[1], lanes, num_warps=warps)
    ids = torch.cat([targets[:, None].long(), logits.topk(count).indices], 1)
    return Scores(ids.int(), logits.gather(1, ids) - log_totals, ranks)
