"""The online softmax of the attention kernels, and the merging of contexts that were split (split-KV).

Scores are in units of log2, so that the exponential is a power of two.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.attention.worklist import MERGE_WORDS, Worklist

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees no key of its split gives no NaN
_SLOTS_AT_ONCE = tl.constexpr(32)
_MERGED_DIMS = 256  # by one program, which holds them for each of those slots


@triton.jit
def accumulate(
    scores: tl.tensor, values: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in one tile of keys. Returns each row's highest score, its sum of weights and its weighted values."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum, acc


@triton.jit
def write_result(
    out: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    first: tl.tensor,  # the task's first token
    slot: tl.tensor,
    token: tl.tensor,  # each row's, within the task
    head: tl.tensor,
    is_row: tl.tensor,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """Writes a task's attention to `out`, or to its slot of `partials` if its context is split."""
    dim = tl.arange(0, acc.shape[1])[None, :]
    inside = is_row[:, None] & (dim < HEAD_SIZE)
    row_sum = tl.maximum(row_sum, 1.0)  # it is less only if no key was seen
    acc /= row_sum[:, None]
    if slot < 0:
        tl.store(out + ((first + token) * HEADS + head)[:, None] * HEAD_SIZE + dim, acc, inside)
    else:
        partial = (slot * TILE + token) * HEADS + head
        tl.store(partials + partial[:, None] * HEAD_SIZE + dim, acc, inside)
        tl.store(partial_lse + partial, row_max + tl.log2(row_sum), is_row)


@triton.jit
def _merge(
    merges: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Combines the partial results of one split context and one head, weighted by their log-sum-exp."""
    merge = merges + tl.program_id(0) * MERGE_WORDS
    count = tl.load(merge + 1)
    if count == 0:
        return
    head = tl.program_id(1)
    dim = tl.program_id(2) * DIMS + tl.arange(0, DIMS)
    first = tl.load(merge).to(tl.int64)
    first_slot = tl.load(merge + 2)
    slots = tl.load(merge + 3)
    for token in range(count):
        row_max = tl.full((), NO_SCORE, tl.float32)
        row_sum = tl.zeros((), tl.float32)
        acc = tl.zeros((DIMS,), tl.float32)
        for start in range(0, slots, _SLOTS_AT_ONCE):
            slot = start + tl.arange(0, _SLOTS_AT_ONCE)
            partial = ((first_slot + slot) * TILE + token) * HEADS + head
            scores = tl.load(partial_lse + partial, slot < slots, -math.inf)
            mask = (slot < slots)[:, None] & (dim < HEAD_SIZE)[None, :]
            values = tl.load(partials + partial[:, None] * HEAD_SIZE + dim[None, :], mask, 0.0)
            new_max = tl.maximum(row_max, tl.max(scores))
            weights = tl.exp2(scores - new_max)
            rescale = tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights)
            acc = acc * rescale + tl.sum(weights[:, None] * values, 0)
        tl.store(out + ((first + token) * HEADS + head) * HEAD_SIZE + dim, acc / row_sum, dim < HEAD_SIZE)


class Partials:
    """The results of one layer's tasks that see only a part of their context."""

    def __init__(self, work: Worklist, tile_tokens: int, heads: int, head_size: int) -> None:
        self._merges = work.merges
        self.lse = work.merges.new_empty((work.slots, tile_tokens, heads), dtype=torch.float32)  # to base 2
        self.values = self.lse.new_empty((*self.lse.shape, head_size))

    def merge_into(self, out: Tensor) -> None:
        if not len(self._merges):
            return
        _, tile_tokens, heads, head_size = self.values.shape
        dims = min(triton.next_power_of_2(head_size), _MERGED_DIMS)
        _merge[len(self._merges), heads, triton.cdiv(head_size, dims)](
            self._merges,
            self.values,
            self.lse,
            out,
            HEADS=heads,
            HEAD_SIZE=head_size,
            TILE=tile_tokens,
            DIMS=dims,
            num_stages=1,
        )
