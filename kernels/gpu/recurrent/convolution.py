"""The causal convolution. Its state is a ring of its latest inputs.

All tokens are computed at once. A tap's input comes from the batch if that has it, and otherwise from the ring.
"""

import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.recurrent.state import Paging, Ring, find_latest, keep, load, ring_row, tile_for
from tune.kernels.gpu.tokenwise.rowwise import apply_activation
from tune.kernels.interface import Convolution, PagedState, TokenBatch
from tune.kernels.state_layout import padded_width

# Layers that differ only in where their state lies share a kernel. headwise.py says why a view's stride is here.
_VARYING = ["x", "stride", "table_width", "first_entry", "tokens", "padding_row"]


@triton.jit(do_not_specialize=_VARYING)
def _convolve(
    x: tl.tensor,
    stride: int,
    pages: tl.tensor,
    offset: int,
    tables: tl.tensor,
    table_width: int,
    first_entry: int,
    positions: tl.tensor,
    table_rows: tl.tensor,
    tokens: int,
    padding_row: int,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
    PAGING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_channel = channel < CHANNELS
    row = tl.load(table_rows + token, token < tokens, padding_row)
    position = tl.load(positions + token, token < tokens, 0)
    table = tables + first_entry + row * table_width
    is_real = row != padding_row

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        lag = TAPS - 1 - tap
        is_in_batch = tl.load(table_rows + token - lag, is_real & (token >= lag), padding_row) == row
        given = tl.load(x + (token - lag) * stride + channel, is_real & is_in_batch & is_channel, 0.0)
        is_kept = ~is_in_batch & (position >= lag) & is_channel
        index = offset + ring_row(tl.maximum(position - lag, 0), RING) + channel
        kept = load(pages, table, index, is_kept, PAGING)
        weight = tl.load(weights + tap * CHANNELS + channel, is_channel, 0.0)
        total = tl.fma(tl.where(is_in_batch, given.to(tl.float32), kept), weight, total)
    if bias is not None:
        total += tl.load(bias + channel, is_channel, 0.0)
    total = tl.where(is_real, apply_activation(total, ACTIVATION), 0.0)
    tl.store(out + token * CHANNELS + channel, total, (token < tokens) & is_channel)


@triton.jit(do_not_specialize=_VARYING)
def _keep_history(
    x: tl.tensor,
    stride: int,
    pages: tl.tensor,
    offset: int,
    tables: tl.tensor,
    table_width: int,
    first_entry: int,
    positions: tl.tensor,
    table_rows: tl.tensor,
    tokens: int,
    padding_row: int,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
    PAGING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, index, is_kept = find_latest(positions, table_rows, token, tokens, padding_row, RING)
    table = tables + first_entry + row * table_width
    keep(x + token * stride, channel, is_kept, pages, table, offset + index, CHANNELS, PAGING)


def convolve(x: Tensor, convolution: Convolution, state: PagedState, batch: TokenBatch) -> Tensor:
    tokens = len(x)
    taps, channels = convolution.weights.shape
    rows, columns = tile_for(channels)
    grid = (triton.cdiv(tokens, rows), triton.cdiv(channels, columns))
    tables = batch.block_tables
    operands = (
        *(x, x.stride(0)),
        *(state.pages, state.offset, tables, tables.stride(0), state.first_entry),
        *(batch.positions, batch.table_rows, tokens, batch.padding_row),
    )
    constants = {
        "CHANNELS": channels,
        "RING": Ring(start=0, rows=taps - 1 + state.max_pending, width=padded_width(channels)),
        "PAGING": Paging.of(state),
        "ROWS": rows,
        "COLUMNS": columns,
    }
    out = x.new_empty((tokens, channels))
    activation = "silu" if convolution.has_silu else "identity"
    _convolve[grid](*operands, convolution.weights, convolution.bias, out, taps, activation, **constants)
    _keep_history[grid](*operands, **constants)
    return out
