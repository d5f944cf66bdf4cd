"""The router of a mixture of experts: it turns a token's logits into its experts and their weights."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.interface import Routing, TokenBatch

_LOWEST = tl.constexpr(-1e30)  # stands in for NaN, which would equal no highest score
_NO_ID = tl.constexpr(1 << 30)
_SCORES_PER_PROGRAM = 128


@triton.jit
def _ranks(scores: tl.tensor, ids: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns each score's place among the `COUNT` highest of its row, or -1. A tie goes to the lower id."""
    rank = tl.full(scores.shape, -1, tl.int32)
    for place in range(COUNT):
        is_free = exists & (rank < 0)
        best = tl.max(tl.where(is_free, scores, -math.inf), 1, keep_dims=True)
        winner = tl.min(tl.where(is_free & (scores == best), ids, _NO_ID), 1, keep_dims=True)
        rank = tl.where(ids == winner, place, rank)
    return rank


@triton.jit
def _in_best_groups(
    scores: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr
) -> tl.tensor:
    """Returns whether an expert is in one of the groups whose two best scores have the highest sums."""
    own_group = expert // (EXPERTS // GROUPS)
    sums = tl.zeros_like(scores)  # each expert has its group's
    for group in range(GROUPS):
        is_in_best_two = _ranks(scores, expert, own_group == group, 2) >= 0
        sums = tl.where(own_group == group, tl.sum(tl.where(is_in_best_two, scores, 0.0), 1, keep_dims=True), sums)
    return _ranks(sums, own_group, expert < EXPERTS, CHOSEN_GROUPS) >= 0


@triton.jit(do_not_specialize=["tokens", "padding_row"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    table_rows: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    tokens: int,
    padding_row: int,
    SCORING: tl.constexpr,
    NORMALISES: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Routes some tokens. Their experts are chosen by `merits`, and weighted by `scores`."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    is_expert = expert < EXPERTS
    merits = tl.load(logits + token * EXPERTS + expert, (token < tokens) & is_expert, 0.0).to(tl.float32)
    merits = tl.where(is_expert, tl.where(merits > _LOWEST, merits, _LOWEST), -math.inf)
    if SCORING == "softmax":
        scores = tl.exp(merits - tl.max(merits, 1, keep_dims=True))
        if not NORMALISES:
            scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(merits)
        merits = scores
        if bias is not None:
            merits += tl.load(bias + expert, is_expert, 0.0)
            merits = tl.where(merits > _LOWEST, merits, _LOWEST)
        if CHOSEN_GROUPS < GROUPS:
            merits = tl.where(_in_best_groups(merits, expert, EXPERTS, GROUPS, CHOSEN_GROUPS), merits, -math.inf)

    rank = _ranks(merits, expert, is_expert, CHOICES)
    if NORMALISES:
        scores /= tl.sum(tl.where(rank >= 0, scores, 0.0), 1, keep_dims=True) + 1e-20
    if gains is not None:
        scores *= tl.load(gains + expert, is_expert, 0.0)
    is_padding = tl.load(table_rows + token, token < tokens, 0) == padding_row
    is_chosen = (token < tokens) & (rank >= 0)
    tl.store(chosen + token * CHOICES + rank, tl.where(is_padding, -1, expert), is_chosen)
    tl.store(weights + token * CHOICES + rank, tl.where(is_padding, 0.0, scores), is_chosen)


def route(logits: Tensor, routing: Routing, batch: TokenBatch) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    chosen = logits.new_empty((tokens, routing.choices), dtype=torch.int32)
    weights = logits.new_empty((tokens, routing.choices), dtype=torch.float32)
    lanes = triton.next_power_of_2(experts)
    rows = max(_SCORES_PER_PROGRAM // lanes, 1)
    _route[(triton.cdiv(tokens, rows),)](
        logits,
        routing.bias,
        routing.gains,
        batch.table_rows,
        chosen,
        weights,
        tokens,
        batch.padding_row,
        SCORING=routing.scoring,
        NORMALISES=routing.normalises,
        EXPERTS=experts,
        CHOICES=routing.choices,
        GROUPS=routing.groups,
        CHOSEN_GROUPS=routing.chosen_groups,
        ROWS=rows,
        LANES=lanes,
        num_warps=1,
    )
    return chosen, weights
