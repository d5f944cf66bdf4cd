"""Random quantized matrices, for dummy weights and for checks of the kernels."""

import math

import torch
from torch import Tensor

from tune.kernels.quantized.format import FP4_LEVELS, FP8, INT8, Q4_K, Q5_K, Q6_K, WeightFormat
from tune.kernels.quantized.rows import QuantizedRows, layout_of
from tune.kernels.quantized.weight import QuantizedWeight

# Between them, these have every kind of code, of scale and of offset.
SAMPLE_FORMATS = (
    INT8,
    FP8,
    Q4_K,
    Q5_K,
    Q6_K,
    WeightFormat(name="symmetric int4", bits=4, zero_point=8, group_size=32, scale_type="float16"),
    WeightFormat(name="int4 with zero points", bits=4, group_size=128, scale_type="bfloat16", offsets="zero_point"),
    WeightFormat(name="int4 in small groups", bits=4, group_size=16, scale_type="float32", offsets="zero_point"),
    WeightFormat(name="int5 with offsets", bits=5, group_size=32, scale_type="float16", offsets="offset"),
    WeightFormat(name="int8 in groups", bits=8, zero_point=128, group_size=32, scale_type="float16"),
    WeightFormat(name="int8 with zero points", bits=8, group_size=256, scale_type="float16", offsets="zero_point"),
    WeightFormat(name="a wide table", bits=4, table=(*range(-127, 114, 16),), group_size=32, scale_type="int8"),
    WeightFormat(name="MXFP4", bits=4, table=FP4_LEVELS, group_size=32, scale_type="e8m0"),
    WeightFormat(name="NVFP4", bits=4, table=FP4_LEVELS, group_size=16, scale_type="e4m3"),
    WeightFormat(name="FP8 in groups", bits=8, is_fp8=True, group_size=128),
)


def random_weight(format: WeightFormat, outputs: int, inputs: int, generator: torch.Generator) -> QuantizedWeight:
    """Returns a matrix whose products are about as large as its inputs.

    Its rows are overlapping windows of one random vector, so a matrix of any size takes no time or memory.
    """
    codes = 1 << format.bits
    ranges = {
        "codes": (0, codes),
        "zero_points": (codes // 4, codes * 3 // 4),
        "scales": (-128, 128) if format.scale_type == "int8" else (1, 64),
        "offsets": (1, 64),
        "block_scales": (codes // 2, codes),
        "block_offsets": (-codes * codes // 2, -codes * codes // 4),
    }

    def random(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        values = torch.randint(*ranges[name], (sum(shape),), generator=generator)
        if name == "codes" and format.is_fp8:
            values -= (values % 128 == 127).long()  # NaN
        if name == "offsets" and not format.has_blocks:
            values *= -codes // 2
        return values.to(dtype).as_strided(shape, (1, 1))

    tensors = {name: random(name, *layout) for name, layout in layout_of(format, outputs, inputs).items()}
    unscaled = QuantizedRows(**tensors).map(lambda tensor: tensor[:8]).dequantize(format)
    row_scale = 1 / math.sqrt(inputs * max(float(unscaled.square().mean()), 1))
    rows = QuantizedRows(**tensors, row_scales=(0.5 + torch.rand(outputs, generator=generator)) * row_scale)
    return QuantizedWeight(
        format=format, outputs=outputs, inputs=inputs, read=lambda start, stop: rows.map(lambda each: each[start:stop])
    )
