"""The format of a quantized matrix. It imports no torch, so a plan can size weights that it has not downloaded.

Each weight is a small *code*, which stands for a *level*. Consecutive weights of a row form a *group*, which has a
scale and perhaps an offset. With two levels of scales, groups form *blocks*, whose scales multiply theirs:

    weight = row scale × (block scale × scale × (level - zero point) + block offset × offset)

A factor that a format lacks is 1, and an offset that it lacks is 0.
"""

from dataclasses import dataclass, field
from typing import Literal

BLOCK_SIZE = 256  # weights
GROUP_SIZES = (16, 32, 64, 128, 256)

# e8m0 is a power of two, 2^(byte - 127). e4m3 is FP8. The integers come with a float16 scale for each block.
ScaleType = Literal["float32", "float16", "bfloat16", "e8m0", "e4m3", "int8", "uint6"]
_SCALE_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "e8m0": 8, "e4m3": 8, "int8": 8, "uint6": 6}

# The levels of FP4 (e2m1), doubled to make them whole. A row scale of a half undoes that.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """How one matrix is quantized. A code is its own level, unless there is a `table` or it `is_fp8`."""

    name: str = field(compare=False)  # for people to read
    bits: Literal[4, 5, 6, 8]
    table: tuple[int, ...] = ()  # the level of each 4-bit code, from -127 to 127
    is_fp8: bool = False  # a code is an e4m3 number
    zero_point: int = 0  # of all groups
    group_size: int = 0  # one of GROUP_SIZES; or 0, if 8-bit codes have only their row's scale
    scale_type: ScaleType = "float32"
    # What a group has beside its scale: a zero point of its own, as a byte; or an offset, of the scale's type.
    offsets: Literal["none", "zero_point", "offset"] = "none"

    def __post_init__(self) -> None:
        is_integer = not (self.table or self.is_fp8)
        rules = {
            "a table has 16 levels, for 4 bits": not self.table or (self.bits == 4 and len(self.table) == 16),
            "FP8 has 8 bits, in groups of 32 or more": not self.is_fp8 or (self.bits == 8 and self.group_size != 16),
            "only integers have zero points or offsets": is_integer or (self.offsets == "none" and not self.zero_point),
            "there is one zero point, or one for each group": not (self.zero_point and self.offsets == "zero_point"),
            f"a group has one of the sizes {GROUP_SIZES}": self.group_size in (0, *GROUP_SIZES),
            "only FP8 and symmetric int8 can do without groups": bool(self.group_size)
            or self.is_fp8
            or (self.bits, self.zero_point, self.offsets) == (8, 128, "none"),
            "6-bit scales come with offsets, for groups of 32 small unsigned codes": self.scale_type != "uint6"
            or ((self.offsets, self.group_size, self.zero_point) == ("offset", 32, 0) and self.bits < 8),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{self.name} is no weight format: {rule}")

    @property
    def has_blocks(self) -> bool:
        """Whether there are two levels of scales."""
        return self.scale_type in ("int8", "uint6")

    @property
    def bits_per_weight(self) -> float:
        """The size of a weight with its share of the groups' and blocks' scales."""
        if not self.group_size:
            return self.bits
        scale_bits = _SCALE_BITS[self.scale_type]
        group_bits = scale_bits + {"none": 0, "zero_point": 8, "offset": scale_bits}[self.offsets]
        block_bits = (32 if self.offsets == "offset" else 16) if self.has_blocks else 0
        return self.bits + group_bits / self.group_size + block_bits / BLOCK_SIZE


# With a scale for each row. They are what model.quantization makes, and what many checkpoints hold.
INT8 = WeightFormat(name="int8", bits=8, zero_point=128)
FP8 = WeightFormat(name="fp8", bits=8, is_fp8=True)

# llama.cpp's K-quants. model.quantization=int4 makes them too.
Q4_K = WeightFormat(name="Q4_K", bits=4, group_size=32, scale_type="uint6", offsets="offset")
Q5_K = WeightFormat(name="Q5_K", bits=5, group_size=32, scale_type="uint6", offsets="offset")
Q6_K = WeightFormat(name="Q6_K", bits=6, zero_point=32, group_size=16, scale_type="int8")
