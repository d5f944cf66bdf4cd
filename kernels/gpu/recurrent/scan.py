"""The scan of Mamba and of the gated delta rule, a token at a time.

The heads' matrices lie side by side, with a column for each value. No column depends on another, so a program holds
some columns of one request in its registers, and takes that request's tokens in order. Prefill, decode and the replay
of pending tokens all run the same loop, so a token's bits depend on none of them.

A request's state is [column, key size], and then a ring of pending tokens. A row of that has the token's key, value,
step and strength.
"""

from dataclasses import dataclass
from typing import Self

import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.recurrent.state import Paging, Ring, find_latest, keep, load, locate, ring_row, tile_for
from tune.kernels.interface import PagedState, Scan, ScanInputs, TokenBatch
from tune.kernels.state_layout import ScanShape, padded_width

_FLOATS_PER_PROGRAM = 1024  # of the state; they fit in one warp, whose sums need no barrier
_TOKENS_AT_ONCE = tl.constexpr(256)
# Layers that differ only in where their state lies share a kernel. headwise.py says why a view's stride is here.
_VARYING = [
    *("keys", "key_stride", "values", "value_stride", "steps", "step_stride", "strengths", "strength_stride"),
    *("table_width", "first_entry", "padding_row"),
]


@dataclass(frozen=True, kw_only=True)
class _Sizes:
    """The sizes that a scan is compiled with."""

    heads: int
    head_size: int
    key_size: int
    key_width: int
    value_width: int
    group_width: int  # the columns that share a key
    # Where these begin in a row of the ring.
    values_at: int
    steps_at: int
    strengths_at: int

    @classmethod
    def of(cls, shape: ScanShape) -> Self:
        values_at = padded_width(shape.key_width)
        steps_at = values_at + padded_width(shape.value_width)
        return cls(
            heads=shape.heads,
            head_size=shape.head_size,
            key_size=shape.key_size,
            key_width=shape.key_width,
            value_width=shape.value_width,
            group_width=shape.value_width // shape.groups,
            values_at=values_at,
            steps_at=steps_at,
            strengths_at=steps_at + padded_width(shape.heads),
        )


@triton.jit(do_not_specialize=["tokens"])
def _find_requests(table_rows: tl.tensor, firsts: tl.tensor, tokens: int) -> None:
    found = tl.zeros((), tl.int32)
    for start in range(0, tokens, _TOKENS_AT_ONCE):
        token = start + tl.arange(0, _TOKENS_AT_ONCE)
        inside = token < tokens
        before = tl.load(table_rows + token - 1, inside & (token > 0), -1)
        is_first = (tl.load(table_rows + token, inside, -1) != before).to(tl.int32)
        tl.store(firsts + found + tl.cumsum(is_first, 0) - 1, token, is_first > 0)
        found += tl.sum(is_first)


def _first_tokens(batch: TokenBatch) -> Tensor:
    """Returns the index of each request's first token. All further entries, at least one, are the number of tokens."""
    if "first tokens" not in batch.derived:
        tokens = len(batch.table_rows)
        firsts = batch.table_rows.new_full((min(tokens, len(batch.block_tables)) + 1,), tokens)
        _find_requests[(1,)](batch.table_rows, firsts, tokens)
        batch.derived["first tokens"] = firsts
    first_tokens: Tensor = batch.derived["first tokens"]
    return first_tokens


@triton.jit
def _part_of(column: tl.tensor, PART_WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns the columns' head or group. If they all have the same, that is one number, and is worked on once."""
    if PART_WIDTH % COLUMNS == 0:  # noqa: SIM108  (the two have different shapes)
        part = tl.program_id(1) // (PART_WIDTH // COLUMNS)
    else:
        part = column // PART_WIDTH
    return part


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) alone would lose the digits of a small step. The quotient makes up for the sum's rounding.
    rounded = 1 + small
    return tl.maximum(x, 0.0) + tl.where(rounded == 1, small, tl.log(rounded) * small / (rounded - 1))


@triton.jit(do_not_specialize=[*_VARYING, "queries", "query_stride"])
def _scan(
    keys: tl.tensor,
    key_stride: int,
    values: tl.tensor,
    value_stride: int,
    steps: tl.tensor,
    step_stride: int,
    strengths: tl.tensor,
    strength_stride: int,
    pages: tl.tensor,
    offset: int,
    tables: tl.tensor,
    table_width: int,
    first_entry: int,
    positions: tl.tensor,
    table_rows: tl.tensor,
    padding_row: int,
    queries: tl.tensor,
    query_stride: int,
    firsts: tl.tensor,
    settled: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    min_step: float,
    max_step: float,
    HAS_RATE_PER_KEY: tl.constexpr,
    SIZES: tl.constexpr,
    RING: tl.constexpr,
    PAGING: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Runs some columns of one request. `memory` is their state, [column, key size]."""
    first = tl.load(firsts + tl.program_id(0))
    count = tl.load(firsts + tl.program_id(0) + 1) - first
    row = tl.load(table_rows + first, count > 0, padding_row)
    if row == padding_row:
        return
    start = tl.load(positions + first)
    stored_at = tl.load(settled + 2 * row)
    store_at = tl.load(settled + 2 * row + 1)
    table = tables + first_entry + row * table_width

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    head = _part_of(column, SIZES.head_size, COLUMNS)
    key_column = _part_of(column, SIZES.group_width, COLUMNS) * SIZES.key_size + dim
    is_column = column < SIZES.value_width
    is_head = head < SIZES.heads
    is_key = (dim < SIZES.key_size) & (key_column < SIZES.key_width)
    step_bias = tl.load(step_biases + head, is_head, 0.0)
    if HAS_RATE_PER_KEY:
        rate = tl.load(rates + dim * SIZES.heads + head, is_head & (dim < SIZES.key_size), 0.0)
    else:
        rate = tl.load(rates + head, is_head, 0.0)
    if skips is not None:
        skip = tl.load(skips + head, is_head, 0.0)

    cell = offset + column * SIZES.key_size + dim
    is_cell = is_column & (dim < SIZES.key_size)
    memory = load(pages, table, cell, is_cell & (stored_at > 0), PAGING)
    for position in range(stored_at, start + count):
        token = (first + position - start).to(tl.int64)
        query = tl.load(queries + token * query_stride + key_column, is_key & (position >= start), 0.0).to(tl.float32)
        if position >= start:
            key = tl.load(keys + token * key_stride + key_column, is_key, 0.0).to(tl.float32)
            value = tl.load(values + token * value_stride + column, is_column, 0.0).to(tl.float32)
            step = tl.load(steps + token * step_stride + head, is_head, 0.0).to(tl.float32)
            if strengths is not None:
                strength = tl.load(strengths + token * strength_stride + head, is_head, 0.0).to(tl.float32)
        else:
            pending = offset + ring_row(position, RING)
            key = load(pages, table, pending + key_column, is_key, PAGING)
            value = load(pages, table, pending + SIZES.values_at + column, is_column, PAGING)
            step = load(pages, table, pending + SIZES.steps_at + head, is_head, PAGING)
            if strengths is not None:
                strength = load(pages, table, pending + SIZES.strengths_at + head, is_head, PAGING)

        step = tl.minimum(tl.maximum(_softplus(step + step_bias), min_step), max_step)
        memory *= tl.exp(step * rate)
        if strengths is not None:
            update = (value - tl.sum(memory * key, 1, keep_dims=True)) * tl.sigmoid(strength)
        else:
            update = value * step
        memory = tl.fma(key, update, memory)
        if position + 1 == store_at:
            tl.store(locate(pages, table, cell, is_cell, PAGING), memory, is_cell)

        result = tl.sum(memory * query, 1, keep_dims=True)
        if skips is not None:
            result += skip * value
        tl.store(out + token * SIZES.value_width + column, result, is_column & (position >= start))


@triton.jit(do_not_specialize=[*_VARYING, "tokens"])
def _keep_pending(
    keys: tl.tensor,
    key_stride: int,
    values: tl.tensor,
    value_stride: int,
    steps: tl.tensor,
    step_stride: int,
    strengths: tl.tensor,
    strength_stride: int,
    pages: tl.tensor,
    offset: int,
    tables: tl.tensor,
    table_width: int,
    first_entry: int,
    positions: tl.tensor,
    table_rows: tl.tensor,
    padding_row: int,
    tokens: int,
    SIZES: tl.constexpr,
    RING: tl.constexpr,
    PAGING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, index, is_kept = find_latest(positions, table_rows, token, tokens, padding_row, RING)
    table = tables + first_entry + row * table_width
    index += offset
    keep(keys + token * key_stride, column, is_kept, pages, table, index, SIZES.key_width, PAGING)
    values += token * value_stride
    keep(values, column, is_kept, pages, table, index + SIZES.values_at, SIZES.value_width, PAGING)
    keep(steps + token * step_stride, column, is_kept, pages, table, index + SIZES.steps_at, SIZES.heads, PAGING)
    if strengths is not None:
        strengths += token * strength_stride
        keep(strengths, column, is_kept, pages, table, index + SIZES.strengths_at, SIZES.heads, PAGING)


def scan(inputs: ScanInputs, layer: Scan, state: PagedState, batch: TokenBatch) -> Tensor:
    assert batch.settled is not None
    shape = layer.shape
    tokens = len(inputs.values)
    tables = batch.block_tables
    operands = (
        *(inputs.keys, inputs.keys.stride(0)),
        *(inputs.values, inputs.values.stride(0)),
        *(inputs.steps, inputs.steps.stride(0)),
        *(inputs.strengths, 0 if inputs.strengths is None else inputs.strengths.stride(0)),
        *(state.pages, state.offset, tables, tables.stride(0), state.first_entry),
        *(batch.positions, batch.table_rows, batch.padding_row),
    )
    constants = {
        "SIZES": _Sizes.of(shape),
        "RING": Ring(start=shape.matrix_floats, rows=state.max_pending, width=shape.token_floats),
        "PAGING": Paging.of(state),
    }

    firsts = _first_tokens(batch)
    dims = triton.next_power_of_2(shape.key_size)
    columns = min(max(_FLOATS_PER_PROGRAM // dims, 1), triton.next_power_of_2(shape.value_width))
    out = inputs.values.new_zeros((tokens, shape.value_width))
    _scan[len(firsts) - 1, triton.cdiv(shape.value_width, columns)](
        *operands,
        inputs.queries,
        inputs.queries.stride(0),
        firsts,
        batch.settled,
        layer.rates,
        layer.step_biases,
        layer.skips,
        out,
        *map(float, layer.step_limits),
        HAS_RATE_PER_KEY=len(layer.rates) > 1,
        COLUMNS=columns,
        DIMS=dims,
        num_warps=1,
        **constants,
    )

    if state.max_pending:
        widest = max(shape.key_width, shape.value_width)
        rows, columns = tile_for(widest)
        _keep_pending[triton.cdiv(tokens, rows), triton.cdiv(widest, columns)](
            *operands, tokens, ROWS=rows, COLUMNS=columns, **constants
        )
    return out
