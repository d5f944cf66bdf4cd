"""Some rows of a quantized matrix, with a byte for each code. format.py has the formula that joins their parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from tune.kernels.quantized.format import BLOCK_SIZE, ScaleType, WeightFormat

SCALE_DTYPES: dict[ScaleType, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e8m0": torch.float8_e8m0fnu,
    "e4m3": torch.float8_e4m3fn,
    "int8": torch.int8,
    "uint6": torch.uint8,
}


@dataclass(frozen=True, kw_only=True)
class QuantizedRows:
    """The codes and scales of some rows. What their format lacks is None. A row's last group and block may be short."""

    codes: Tensor  # uint8 [rows, width]
    scales: Tensor | None = None  # [rows, groups], of the format's scale type
    zero_points: Tensor | None = None  # uint8 [rows, groups]
    offsets: Tensor | None = None  # as the scales
    block_scales: Tensor | None = None  # float16 [rows, blocks]
    block_offsets: Tensor | None = None  # float16 [rows, blocks]
    row_scales: Tensor | None = None  # float32 [rows]; any format may have them

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Returns the rows of all parts, one after another."""
        return cls(**{name: torch.cat([part.tensors[name] for part in parts]) for name in parts[0].tensors})

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by their fields' names."""
        return {each.name: tensor for each in fields(self) if (tensor := getattr(self, each.name)) is not None}

    def with_row_scales(self) -> Self:
        """Returns it with row scales of 1, if it has none."""
        if self.row_scales is not None:
            return self
        return replace(self, row_scales=torch.ones(len(self.codes), device=self.codes.device))

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Changes each of its tensors alike, such as by choosing rows or by moving it to a device."""
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors.items()})

    def cut(self, *, codes: slice | Tensor, groups: slice | Tensor, blocks: slice = slice(None)) -> Self:
        """Returns some columns of each tensor."""
        columns = {"codes": codes, "block_scales": blocks, "block_offsets": blocks}
        tensors = {name: tensor for name, tensor in self.tensors.items() if name != "row_scales"}
        return replace(self, **{name: _columns(tensor, columns.get(name, groups)) for name, tensor in tensors.items()})

    def check(self, format: WeightFormat, rows: int, width: int) -> None:
        """Raises ValueError unless it has just the tensors of so many rows in a format. Kernels rely on this."""
        expected = layout_of(format, rows, width)
        if self.row_scales is not None:
            expected["row_scales"] = (torch.float32, (rows,))
        found = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in self.tensors.items()}
        if found != expected:
            raise ValueError(f"{format.name} needs {expected}, and got {found}")

    def is_finite(self, format: WeightFormat) -> bool:
        floats = [tensor for tensor in self.tensors.values() if tensor.is_floating_point()]
        has_nan_code = format.is_fp8 and bool((self.codes | 0x80).max() == 0xFF)
        return not has_nan_code and all(tensor.float().isfinite().all() for tensor in floats)

    def dequantize(self, format: WeightFormat) -> Tensor:
        """Returns the weights in float32."""

        def spread(values: Tensor, size: int) -> Tensor:
            return values.float().repeat_interleave(size, 1)[:, : self.codes.shape[1]]

        def of_groups(values: Tensor, block_values: Tensor | None) -> Tensor:
            own = spread(values, format.group_size)
            return own if block_values is None else own * spread(block_values, BLOCK_SIZE)

        weights = _levels(self.codes, format) - format.zero_point
        if self.zero_points is not None:
            weights -= spread(self.zero_points, format.group_size)
        if self.scales is not None:
            weights *= of_groups(self.scales, self.block_scales)
        if self.offsets is not None:
            weights += of_groups(self.offsets, self.block_offsets)
        return weights if self.row_scales is None else weights * self.row_scales[:, None]


def layout_of(format: WeightFormat, rows: int, width: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """Returns the type and shape of each tensor that a format needs."""
    layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {"codes": (torch.uint8, (rows, width))}
    if not format.group_size:
        return layout
    groups = (rows, -(-width // format.group_size))
    blocks = (rows, -(-width // BLOCK_SIZE))
    layout["scales"] = (SCALE_DTYPES[format.scale_type], groups)
    if format.has_blocks:
        layout["block_scales"] = (torch.float16, blocks)
    if format.offsets == "zero_point":
        layout["zero_points"] = (torch.uint8, groups)
    if format.offsets == "offset":
        layout["offsets"] = layout["scales"]
        if format.has_blocks:
            layout["block_offsets"] = layout["block_scales"]
    return layout


def _columns(tensor: Tensor, chosen: slice | Tensor) -> Tensor:
    if isinstance(chosen, slice) or tensor.dtype != torch.uint8:
        return tensor[:, chosen]
    return tensor.gather(1, (chosen % tensor.shape[1]).expand(len(tensor), -1))  # four times as quick as indexing


def _levels(codes: Tensor, format: WeightFormat) -> Tensor:
    if format.is_fp8:
        return codes.view(torch.float8_e4m3fn).float()
    if format.table:
        return torch.tensor(format.table, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float()
