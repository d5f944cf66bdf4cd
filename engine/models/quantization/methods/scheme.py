"""How a checkpoint stores one quantized matrix, and the weight format that holds it without loss."""

import math
from dataclasses import dataclass
from typing import Literal

from tune.engine.errors import ConfigError
from tune.kernels.quantized.format import FP4_LEVELS, GROUP_SIZES, ScaleType, WeightFormat

# How the codes lie in the file:
#   plain    `weight`, a row for each output: int8, FP8, or two FP4 codes in a byte
#   packed   compressed-tensors' `weight_packed`, a row for each output: integers in int32 words, or FP4 in bytes
#   gptq     `qweight`, a column for each output, in int32 words. Zero points are stored less one.
#   gptq_v2  the same, with zero points as they are
#   awq      `qweight`, a row for each input, with eight outputs in an int32 word
Packing = Literal["plain", "packed", "gptq", "gptq_v2", "awq"]

_WIDER_BITS: dict[int, Literal[4, 5, 6, 8]] = {1: 4, 2: 4, 3: 4, 4: 4, 5: 5, 6: 6, 7: 8, 8: 8}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """What a config says about a quantized matrix. One that no weight format can hold is refused."""

    kind: Literal["int", "fp8", "fp4"]
    bits: int
    packing: Packing = "plain"
    group_size: int = 0  # the inputs that share a scale; or 0, if all of a row do
    block_rows: int = 1  # the outputs that share a group's scale
    is_symmetric: bool = True
    has_act_order: bool = False  # whether a tensor has to say which group each input is in
    scale_type: ScaleType = "float32"  # what a plan expects. When the weights load, the file's type counts.

    def __post_init__(self) -> None:
        if self.bits not in _WIDER_BITS:
            raise ConfigError(f"weights of {self.bits} bits are not supported; supported: 1 to 8")
        multiple = 32 if self.kind == "fp8" else 16
        if self.group_size % multiple:
            raise ConfigError(
                f"{self.name} in groups of {self.group_size} is not supported; supported: multiples of {multiple}"
            )
        if self.kind != "int" and not self.is_symmetric:
            raise ConfigError(f"{self.name} with zero points is not supported")
        if self.kind == "fp4" and not self.group_size:
            raise ConfigError("FP4 without groups is not supported; supported: NVFP4 and MXFP4")

    @property
    def name(self) -> str:
        if self.kind == "int":
            return f"int{self.bits}"
        return {"e4m3": "NV", "e8m0": "MX"}.get(self.scale_type, "") + self.kind.upper()

    @property
    def is_transposed(self) -> bool:
        """Whether its tensors have a column for each output, whatever the layer that they were made from had."""
        return self.packing in ("gptq", "gptq_v2", "awq")

    @property
    def format(self) -> WeightFormat:
        """Codes may get more bits, and a group may become several that repeat its scale. No value changes."""
        bits = _WIDER_BITS[self.bits]
        is_integer = self.kind == "int"
        has_groups = bool(self.group_size) or bits < 8 or not self.is_symmetric
        return WeightFormat(
            name=self.name,
            bits=bits,
            table=FP4_LEVELS if self.kind == "fp4" else (),
            is_fp8=self.kind == "fp8",
            zero_point=1 << (bits - 1) if is_integer and self.is_symmetric else 0,
            group_size=math.gcd(self.group_size, max(GROUP_SIZES)) if has_groups else 0,
            scale_type=self.scale_type if has_groups else "float32",
            offsets="none" if self.is_symmetric else "zero_point",
        )


FP8_BY_ROW = Scheme(kind="fp8", bits=8)  # also with one scale for the whole tensor
MXFP8 = Scheme(kind="fp8", bits=8, group_size=32, scale_type="e8m0")
MXFP4 = Scheme(kind="fp4", bits=4, group_size=32, scale_type="e8m0")
NVFP4 = Scheme(kind="fp4", bits=4, group_size=16, scale_type="e4m3")
