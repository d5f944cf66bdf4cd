"""What becomes of each of GGUF's tensor types: a weight format of the same size, or floats."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tune.engine.config.knobs import format_bytes
from tune.engine.kv_cache.spec import dtype_bytes
from tune.engine.models.gguf.header import size_of
from tune.engine.models.spec.quantization import Readers
from tune.kernels.quantized.format import FP4_LEVELS, Q4_K, Q5_K, Q6_K, WeightFormat

_IQ4_LEVELS = tuple(gguf.quants.IQ4_NL.kvalues)
# The names of llama-quantize's mixes of types, such as Q4_K_M, by general.file_type.
_MIXES: dict[object, str] = {
    mix.value: mix.name.removeprefix("MOSTLY_") for mix in gguf.LlamaFileType if "Q" in mix.name
}

FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
# The types that run as they are. Any other is dequantized as it loads.
FORMATS = {
    Type[format.name]: format
    for format in (
        WeightFormat(name="Q8_0", bits=8, zero_point=128, group_size=32, scale_type="float16"),
        WeightFormat(name="Q4_0", bits=4, zero_point=8, group_size=32, scale_type="float16"),
        WeightFormat(name="Q5_0", bits=5, zero_point=16, group_size=32, scale_type="float16"),
        WeightFormat(name="Q4_1", bits=4, group_size=32, scale_type="float16", offsets="offset"),
        WeightFormat(name="Q5_1", bits=5, group_size=32, scale_type="float16", offsets="offset"),
        Q4_K,
        Q5_K,
        Q6_K,
        WeightFormat(name="IQ4_NL", bits=4, table=_IQ4_LEVELS, group_size=32, scale_type="float16"),
        WeightFormat(name="IQ4_XS", bits=4, table=_IQ4_LEVELS, group_size=32, scale_type="int8"),
        WeightFormat(name="MXFP4", bits=4, table=FP4_LEVELS, group_size=32, scale_type="e8m0"),
        WeightFormat(name="NVFP4", bits=4, table=FP4_LEVELS, group_size=16, scale_type="e4m3"),
    )
}


@functools.cache
def can_load(kind: Type) -> bool:
    """Whether a type runs as it is, or the gguf package can dequantize it."""
    if kind in FLOATS or kind in FORMATS:
        return True
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


@dataclass(frozen=True, kw_only=True)
class GgufQuantization:
    """The types of a GGUF's matrices. It implements `StoredQuantization`."""

    name: str
    formats: Mapping[str, WeightFormat]  # by a matrix's name in a Llama
    dequantized_dtype: str  # of the types that have no format
    notes: tuple[str, ...]

    def format_of(self, weight_name: str) -> WeightFormat | None:
        return self.formats.get(weight_name)

    def assemble(self, stored: Readers) -> Readers:
        """A GGUF's tensors hold their own scales."""
        return stored


def quantization_of(
    types: Mapping[str, Type], weights_by_type: Counter[Type], file_type: object, dtype: str
) -> GgufQuantization | None:
    """Returns None for a file of floats. `types` are by a weight's name, and `file_type` is the header's."""
    quantized = Counter({kind: count for kind, count in weights_by_type.items() if kind not in FLOATS})
    if not quantized:
        return None
    mix = _MIXES[file_type] if file_type in _MIXES else quantized.most_common(1)[0][0].name
    rare = {kind: count for kind, count in quantized.items() if kind not in FORMATS}
    return GgufQuantization(
        name=f"GGUF {mix}",
        formats={name: FORMATS[kind] for name, kind in types.items() if kind in FORMATS},
        dequantized_dtype=dtype,
        notes=(_note_on(rare, dtype),) if rare else (),
    )


def _note_on(weights_by_type: Mapping[Type, int], dtype: str) -> str:
    stored_bytes = sum(size_of(kind, count) for kind, count in weights_by_type.items())
    loaded_bytes = sum(weights_by_type.values()) * dtype_bytes(dtype)
    return (
        f"The GGUF's {' and '.join(sorted(kind.name for kind in weights_by_type))} tensors are loaded as {dtype}, and "
        f"take {format_bytes(loaded_bytes)} in place of {format_bytes(stored_bytes)}. "
        "Types such as Q4_K_M, Q4_0 and IQ4_XS run at their own size."
    )
