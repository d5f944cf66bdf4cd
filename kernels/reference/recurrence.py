"""The recurrent ops in plain torch, a request and a token at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tune.kernels.interface import Convolution, PagedState, Scan, ScanInputs, TokenBatch


class _Run(NamedTuple):
    """One request's tokens in a batch."""

    row: int
    tokens: slice
    start: int  # the first one's position
    end: int


class _Region:
    """One request's floats of a paged state, from `first` on, as a [rows, width] matrix."""

    def __init__(self, state: PagedState, batch: TokenBatch, row: int, first: int, rows: int, width: int) -> None:
        page = state.pages.shape[1]
        indices = state.offset + first + torch.arange(rows * width, device=state.pages.device).view(rows, width)
        self._pages = state.pages
        self._blocks = batch.block_tables[row, state.first_entry + indices // page]
        self._offsets = indices % page

    def read(self, rows: list[int] | slice) -> Tensor:
        return self._pages[self._blocks[rows], self._offsets[rows]]

    def write(self, rows: list[int] | slice, values: Tensor) -> None:
        self._pages[self._blocks[rows], self._offsets[rows]] = values

    def recall(self, start: int, end: int) -> Tensor:
        """Returns the rows of some positions, from a region that `remember` has filled."""
        return self.read([position % len(self._blocks) for position in range(start, end)])

    def remember(self, values: Tensor, end: int) -> None:
        """Keeps as many of the last rows before the position `end` as fit, each at its position modulo that number."""
        count = min(len(values), len(self._blocks))
        self.write([position % len(self._blocks) for position in range(end - count, end)], values[-count:])


def _runs(batch: TokenBatch) -> Iterator[_Run]:
    rows, counts = (part.tolist() for part in batch.table_rows.unique_consecutive(return_counts=True))
    first = 0
    for row, count in zip(rows, counts, strict=True):
        if row != batch.padding_row:
            start = int(batch.positions[first])
            yield _Run(row, slice(first, first + count), start, start + count)
        first += count


def convolve(x: Tensor, convolution: Convolution, state: PagedState, batch: TokenBatch) -> Tensor:
    taps, channels = convolution.weights.shape
    out = torch.zeros(x.shape, device=x.device)
    for run in _runs(batch):
        history = _Region(state, batch, run.row, 0, taps - 1 + state.max_pending, channels)
        earlier = history.recall(max(run.start - taps + 1, 0), run.start)
        inputs = functional.pad(torch.cat([earlier, x[run.tokens]]), (0, 0, taps - 1 - len(earlier), 0))
        sums = (inputs.unfold(0, taps, 1) * convolution.weights.T).sum(2)
        if convolution.bias is not None:
            sums += convolution.bias
        out[run.tokens] = functional.silu(sums) if convolution.has_silu else sums
        history.remember(x[run.tokens], run.end)
    return out


def scan(inputs: ScanInputs, layer: Scan, state: PagedState, batch: TokenBatch) -> Tensor:
    assert batch.settled is not None
    shape = layer.shape
    strengths = inputs.steps if inputs.strengths is None else inputs.strengths
    given = torch.cat([inputs.keys, inputs.values, inputs.steps, strengths], 1)
    out = torch.zeros(inputs.values.shape, device=given.device)
    for run in _runs(batch):
        stored_at, store_at = batch.settled[run.row].tolist()
        matrix = _Region(state, batch, run.row, 0, shape.key_size, shape.value_width)
        pending = _Region(state, batch, run.row, shape.matrix_floats, state.max_pending, given.shape[1])
        tokens = torch.cat([pending.recall(stored_at, run.start), given[run.tokens]])
        memory = matrix.read(slice(None)) if stored_at else out.new_zeros(shape.key_size, shape.value_width)
        for position, token in enumerate(tokens, stored_at):
            memory = _advance(memory, token, layer, is_delta=inputs.strengths is not None)
            if position >= run.start:
                index = run.tokens.start + position - run.start
                out[index] = (memory * _for_each_column(inputs.queries[index], layer)).sum(0)
            if position + 1 == store_at:
                matrix.write(slice(None), memory)
        pending.remember(given[run.tokens], run.end)
    if layer.skips is not None:
        is_real = (batch.table_rows != batch.padding_row)[:, None]
        out += torch.where(is_real, inputs.values * layer.skips.repeat_interleave(shape.head_size), 0)
    return out


def _advance(memory: Tensor, token: Tensor, layer: Scan, is_delta: bool) -> Tensor:
    """Returns the [key size, heads * head size] state after one more token."""
    shape = layer.shape
    key, value, step, strength = token.split([shape.key_width, shape.value_width, shape.heads, shape.heads])
    key = _for_each_column(key, layer)
    step = functional.softplus(step + layer.step_biases).clamp(*layer.step_limits)
    memory = memory * (step * layer.rates).exp().repeat_interleave(shape.head_size, 1)
    if is_delta:
        taken_in = (value - (memory * key).sum(0)) * strength.sigmoid().repeat_interleave(shape.head_size)
    else:
        taken_in = value * step.repeat_interleave(shape.head_size)
    return torch.addcmul(memory, key, taken_in)


def _for_each_column(key: Tensor, layer: Scan) -> Tensor:
    """Gives each column of the state the key, or the query, of its group."""
    shape = layer.shape
    return key.view(shape.groups, shape.key_size).T.repeat_interleave(shape.value_width // shape.groups, 1)
