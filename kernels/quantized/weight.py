"""A quantized matrix on its way from a file to a backend. It is read a few rows at a time, and can shard itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tune.kernels.quantized.format import BLOCK_SIZE, WeightFormat
from tune.kernels.quantized.rows import QuantizedRows

Read = Callable[[int, int], QuantizedRows]  # takes the first row, and the row after the last

_WEIGHTS_AT_ONCE = 1 << 20  # few enough that the copies made in reading them stay in the processor's cache
_ROW_MULTIPLE = 32  # so that no two reads share a panel of the native backend
_UNEVEN_GROUP_SIZE = 32  # groups of uneven sizes are cut and padded to this


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantizedWeight:
    """An [outputs, inputs] matrix of codes and scales. Like a tensor it has a shape, and slicing it reads nothing.

    Groups are always consecutive codes. Where a file's are not, or a shard begins inside one, `columns` says which
    input each code multiplies.
    """

    format: WeightFormat
    outputs: int
    inputs: int
    read: Read
    columns: Tensor | None = None  # int32 [width], with -1 for padding; if None, the inputs in order

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.outputs, self.inputs))

    @property
    def width(self) -> int:
        """The number of codes in a row."""
        return self.inputs if self.columns is None else len(self.columns)

    def __len__(self) -> int:
        return self.outputs

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Self:
        rows, inputs = index if isinstance(index, tuple) else (index, slice(None))
        return self._with_rows(range(self.outputs)[rows])._with_inputs(range(self.inputs)[inputs])

    def pieces(self) -> Iterator[tuple[int, QuantizedRows]]:
        """Reads all rows, a few at a time, and yields them with the number of the first."""
        count = max(_WEIGHTS_AT_ONCE // self.width // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
        for start in range(0, self.outputs, count):
            stop = min(start + count, self.outputs)
            rows = self.read(start, stop)
            rows.check(self.format, stop - start, self.width)
            yield start, rows

    def dequantize(self) -> Tensor:
        """Returns the matrix in float32."""
        stored = torch.cat([rows.dequantize(self.format) for _, rows in self.pieces()])
        return in_input_order(stored, self.columns, self.inputs)

    def can_join(self, other: Self) -> bool:
        """Whether the two can be rows of one packed matrix."""
        if self.columns is None or other.columns is None:
            return self.format == other.format and self.columns is other.columns
        return self.format == other.format and self.columns.equal(other.columns)

    def take_rows(self, rows: Tensor) -> Self:
        """Returns those rows, in that order. Rows that are neighbours in it should lie close together."""

        def read(start: int, stop: int) -> QuantizedRows:
            wanted = rows[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1).map(lambda tensor: tensor.index_select(0, wanted - first))

        return replace(self, outputs=len(rows), read=read)

    def regrouped(self, group_of: Tensor) -> Self:
        """Sorts the codes by group. Until then, `group_of` says which of a row's scales each has; -1 drops a code.

        That is how act-order checkpoints are stored. A format with blocks cannot be regrouped.
        """
        kept = (group_of >= 0).nonzero()[:, 0]
        positions = kept[group_of[kept].argsort(stable=True)]
        groups, counts = group_of[positions].long().unique_consecutive(return_counts=True)
        size = self.format.group_size
        if (counts % size).any():
            size = min(size, _UNEVEN_GROUP_SIZE)
        parts = positions.split(counts.tolist())
        positions = torch.cat([functional.pad(part, (0, -len(part) % size), value=-1) for part in parts])
        groups = groups.repeat_interleave(-(-counts // size))
        columns = positions if self.columns is None else torch.where(positions < 0, -1, self.columns[positions])
        return replace(
            self,
            format=replace(self.format, group_size=size),
            read=lambda start, stop: self.read(start, stop).cut(codes=positions, groups=groups),
            columns=None if columns.equal(torch.arange(self.inputs)) else columns.int(),
        )

    def _with_rows(self, rows: range) -> Self:
        return replace(self, outputs=len(rows), read=lambda start, stop: self.read(rows[start], rows[stop - 1] + 1))

    def _with_inputs(self, own: range) -> Self:
        if len(own) == self.inputs:
            return self
        group_size = self.format.group_size or 1
        if self.columns is not None and not self.format.has_blocks:
            is_own = (self.columns >= own.start) & (self.columns < own.stop)
            group_of = torch.where(is_own, torch.arange(self.width) // group_size, -1)
            return replace(self, inputs=len(own), columns=self.columns - own.start).regrouped(group_of)
        assert self.columns is None, "a matrix with blocks is sharded only once"
        # What shares a scale with its first input is kept, as padding.
        first = own.start - own.start % (BLOCK_SIZE if self.format.has_blocks else group_size)

        def covering(size: int) -> slice:
            return slice(first // size, -(-own.stop // size))

        def read(start: int, stop: int) -> QuantizedRows:
            rows = self.read(start, stop)
            return rows.cut(codes=covering(1), groups=covering(group_size), blocks=covering(BLOCK_SIZE))

        columns = torch.arange(first - own.start, len(own), dtype=torch.int32).clamp(min=-1)
        return replace(self, inputs=len(own), read=read, columns=None if first == own.start else columns)


Weight = Tensor | QuantizedWeight


def dense(weight: Weight) -> Tensor:
    """Returns a weight as a tensor of floats."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def runs_of(parts: Sequence[Weight]) -> list[range]:
    """Divides the parts of a joined matrix into runs, each of which can be packed as one."""

    def can_join(one: Weight, other: Weight) -> bool:
        if isinstance(one, Tensor) or isinstance(other, Tensor):
            return isinstance(one, Tensor) and isinstance(other, Tensor)
        return one.can_join(other)

    starts = [0, *(index for index in range(1, len(parts)) if not can_join(parts[index - 1], parts[index]))]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(parts)], strict=True)]


def in_stored_order(x: Tensor, columns: Tensor | None) -> Tensor:
    """Returns activations with a column for each code. Padding gets zeros."""
    return x if columns is None else functional.pad(x, (0, 1))[:, columns]


def in_input_order(weights: Tensor, columns: Tensor | None, inputs: int) -> Tensor:
    """Returns dequantized rows with a column for each input."""
    if columns is None:
        return weights
    out = weights.new_empty(len(weights), inputs)
    out[:, columns[columns >= 0]] = weights[:, columns >= 0]
    return out
