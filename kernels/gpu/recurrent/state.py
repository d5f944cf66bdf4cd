"""Finds a request's recurrent state in its pages, and keeps its latest inputs there.

Those inputs lie in a *ring*: rows of floats, in which a token has the row of its position modulo their number. Many
programs read a ring, so it is written by a launch of its own, after theirs.
"""

from dataclasses import dataclass
from typing import Self

import triton
import triton.language as tl

from tune.kernels.interface import PagedState

_VALUES_PER_PROGRAM = 1024
_MAX_COLUMNS = 256


@dataclass(frozen=True, kw_only=True)
class Paging:
    """The constants of a `PagedState` that a kernel is compiled with."""

    page_size: int
    page_stride: int

    @classmethod
    def of(cls, state: PagedState) -> Self:
        return cls(page_size=state.pages.shape[1], page_stride=state.pages.stride(0))


@dataclass(frozen=True, kw_only=True)
class Ring:
    """Where a ring lies in an op's state, in floats."""

    start: int
    rows: int
    width: int


def tile_for(width: int) -> tuple[int, int]:
    """Returns the tokens and the columns of a program that treats each value by itself."""
    columns = min(triton.next_power_of_2(width), _MAX_COLUMNS)
    return _VALUES_PER_PROGRAM // columns, columns


@triton.jit
def locate(pages: tl.tensor, table: tl.tensor, index: tl.tensor, mask: tl.tensor, PAGING: tl.constexpr) -> tl.tensor:
    """Returns pointers to some floats of a request. `table` points to the entry of its first page."""
    block = tl.load(table + index // PAGING.page_size, mask, 0).to(tl.int64)
    return pages + (block * PAGING.page_stride + index % PAGING.page_size)


@triton.jit
def load(pages: tl.tensor, table: tl.tensor, index: tl.tensor, mask: tl.tensor, PAGING: tl.constexpr) -> tl.tensor:
    """Returns some floats of a request, and zeros outside the mask."""
    return tl.load(locate(pages, table, index, mask, PAGING), mask, 0.0)


@triton.jit
def ring_row(position: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    """Returns the index of the first float of a position's row."""
    return RING.start + position % RING.rows * RING.width


@triton.jit
def find_latest(
    positions: tl.tensor, table_rows: tl.tensor, token: tl.tensor, tokens: int, padding_row: int, RING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tokens' table rows, their rows in the ring, and whether they are among the last that fit in it."""
    row = tl.load(table_rows + token, token < tokens, padding_row)
    later_row = tl.load(table_rows + token + RING.rows, token + RING.rows < tokens, padding_row)
    position = tl.load(positions + token, token < tokens, 0)
    return row, ring_row(position, RING), (row != padding_row) & (row != later_row)


@triton.jit
def keep(
    x: tl.tensor,  # points to each token's first value
    column: tl.tensor,
    is_kept: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,  # where each token's first value goes
    WIDTH: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """Copies some columns of some tokens to their requests' pages."""
    inside = is_kept & (column < WIDTH)
    tl.store(locate(pages, table, index + column, inside, PAGING), tl.load(x + column, inside).to(tl.float32), inside)
