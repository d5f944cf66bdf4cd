"""Reads a module's tensors in each of the packings that a `Scheme` names. Codes stay in the file until needed."""

from collections.abc import Callable

import torch
from torch import Tensor

from tune.engine.models.quantization.methods.scheme import Scheme
from tune.engine.models.quantization.stored import bit_fields
from tune.engine.models.quantization.stored.module_tensors import ModuleTensors
from tune.engine.models.quantization.stored.stored_matrix import StoredMatrix

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_POWERS_OF_TWO = (torch.uint8, torch.float8_e8m0fnu)
_INDICES = (torch.int32, torch.int64)
_WORDS = (torch.int32,)

ReadCodes = Callable[[int, int], Tensor]


def read(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    """Checks all of a module's tensors against a scheme and against each other."""
    matrix = _by_columns(tensors, scheme) if scheme.is_transposed else _by_rows(tensors, scheme)
    tensors.finish()
    return matrix


def _by_columns(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    """Reads AWQ and GPTQ."""
    bits = scheme.bits
    words = tensors.matrix("qweight", _WORDS)
    is_awq = scheme.packing == "awq"
    outputs, inputs = (8 * words.shape[1], len(words)) if is_awq else (words.shape[1], 32 * len(words) // bits)

    def codes(start: int, stop: int) -> Tensor:
        if is_awq:
            return bit_fields.unpack_awq(words, start, stop)
        return bit_fields.unpack(bit_fields.columns_as_rows(words, start, stop), bits, inputs)

    groups = _count_groups(scheme, inputs)
    scales = tensors.shaped("scales", _FLOATS, groups, outputs).T
    zero_words = tensors.shaped("qzeros", _WORDS, groups, bit_fields.words_for(outputs, bits))
    if is_awq:
        zero_points = bit_fields.unpack_awq(zero_words, 0, outputs)
    else:
        unpack = bit_fields.plus_one if scheme.packing == "gptq" else bit_fields.unpack
        zero_points = unpack(zero_words, bits, outputs).T
    return StoredMatrix(
        scheme=scheme,
        outputs=outputs,
        inputs=inputs,
        codes=codes,
        scales=scales,
        zero_points=_unless_symmetric(zero_points, tensors, "qzeros", scheme),
        group_of=_group_of(tensors, "g_idx", scheme, inputs),
    )


def _by_rows(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    """Reads compressed-tensors, FP8 and ModelOpt."""
    outputs, inputs, codes = _codes_by_rows(tensors, scheme)
    return StoredMatrix(
        scheme=scheme,
        outputs=outputs,
        inputs=inputs,
        codes=codes,
        scales=_scales(tensors, scheme, outputs, inputs),
        zero_points=_zero_points(tensors, scheme, outputs, inputs),
        row_scales=_fp4_row_scales(tensors, scheme, outputs) if scheme.kind == "fp4" else None,
        group_of=_group_of(tensors, "weight_g_idx", scheme, inputs),
    )


def _codes_by_rows(tensors: ModuleTensors, scheme: Scheme) -> tuple[int, int, ReadCodes]:
    """Returns the matrix's outputs and inputs, and a function that reads its codes."""
    part = "weight_packed" if scheme.packing == "packed" else "weight"
    if scheme.kind == "int" and scheme.packing == "plain":
        data = tensors.matrix(part, (torch.int8,))
        return len(data), data.shape[1], lambda start, stop: _unsigned(data[start:stop], tensors, part, scheme)
    if scheme.kind == "int":
        data = tensors.matrix(part, _WORDS)
        outputs, inputs = tensors.shaped("weight_shape", _INDICES, 2).tolist()
        if data.shape != (outputs, bit_fields.words_for(inputs, scheme.bits)):
            tensors.refuse_shape(part, data, f"{outputs} rows of {inputs} codes (weight_shape) with {scheme.bits} bits")
    else:
        data = tensors.matrix(part, (torch.float8_e4m3fn if scheme.kind == "fp8" else torch.uint8,))
        outputs, inputs = len(data), data.shape[1] * 8 // scheme.bits
    return outputs, inputs, lambda start, stop: bit_fields.unpack(data[start:stop], scheme.bits, inputs)


def _scales(tensors: ModuleTensors, scheme: Scheme, outputs: int, inputs: int) -> Tensor:
    # In spite of its name, `weight_scale_inv` multiplies the codes too.
    part = "weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"
    dtypes: tuple[torch.dtype, ...] = _FLOATS
    if scheme.scale_type == "e4m3":
        dtypes = (torch.float8_e4m3fn,)
    elif scheme.scale_type == "e8m0":
        dtypes = _POWERS_OF_TWO
    elif scheme.kind == "fp8":
        dtypes += _POWERS_OF_TWO
    scales = _for_each_group(tensors, part, dtypes, scheme, outputs, inputs)
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def _zero_points(tensors: ModuleTensors, scheme: Scheme, outputs: int, inputs: int) -> Tensor | None:
    """Early versions of compressed-tensors store them unpacked, and also for symmetric weights."""
    part = "weight_zero_point"
    if scheme.is_symmetric and part not in tensors:
        return None
    if scheme.kind != "int":
        if tensors.take(part, (*_FLOATS, torch.float8_e4m3fn, torch.int8, torch.uint8)).float().any():
            tensors.refuse(part, f"is not zero, and {scheme.name} with zero points is not supported")
        return None
    if tensors.take(part, (torch.int8, *_WORDS)).dtype == torch.int8:
        signed = _for_each_group(tensors, part, (torch.int8,), scheme, outputs, inputs)
        zero_points = _unsigned(signed, tensors, part, scheme)
    else:
        rows = -(-outputs // scheme.block_rows)
        words = tensors.shaped(part, _WORDS, bit_fields.words_for(rows, scheme.bits), _count_groups(scheme, inputs))
        zero_points = bit_fields.unpack(words.T, scheme.bits, rows).T
    return _unless_symmetric(zero_points, tensors, part, scheme)


def _fp4_row_scales(tensors: ModuleTensors, scheme: Scheme, outputs: int) -> Tensor:
    """NVFP4 has a scale for the whole tensor: compressed-tensors divides by it, and ModelOpt multiplies."""
    half = torch.full((outputs,), 0.5)  # the levels of FP4 are doubled
    if scheme.scale_type != "e4m3":
        return half
    if scheme.packing == "packed":
        return half / tensors.for_each_row("weight_global_scale", _FLOATS, outputs)[:, 0]
    return half * tensors.for_each_row("weight_scale_2", _FLOATS, outputs)[:, 0]


def _for_each_group(
    tensors: ModuleTensors, part: str, dtypes: tuple[torch.dtype, ...], scheme: Scheme, outputs: int, inputs: int
) -> Tensor:
    if not scheme.group_size:
        return tensors.for_each_row(part, dtypes, outputs)
    return tensors.shaped(part, dtypes, -(-outputs // scheme.block_rows), _count_groups(scheme, inputs))


def _count_groups(scheme: Scheme, inputs: int) -> int:
    return -(-inputs // (scheme.group_size or inputs))


def _unsigned(signed: Tensor, tensors: ModuleTensors, part: str, scheme: Scheme) -> Tensor:
    codes = signed.view(torch.uint8) + (1 << (scheme.bits - 1))
    if scheme.bits < 8 and int(codes.max()) >> scheme.bits:
        tensors.refuse(part, f"has values that do not fit {scheme.bits} bits")
    return codes


def _unless_symmetric(zero_points: Tensor, tensors: ModuleTensors, part: str, scheme: Scheme) -> Tensor | None:
    """Drops the zero points of a symmetric scheme, if they are all in the middle as they should be."""
    if not scheme.is_symmetric:
        return zero_points
    middle = 1 << (scheme.bits - 1)
    least, most = map(int, zero_points.aminmax())
    if least == most != middle:  # as when a GPTQ file is in the other of the two formats than its config says
        tensors.refuse(part, f"gives all groups the zero point {least}, but symmetric {scheme.name} has {middle}")
    return None if least == most else zero_points


def _group_of(tensors: ModuleTensors, part: str, scheme: Scheme, inputs: int) -> Tensor | None:
    """Returns each input's group; or None, if the groups are consecutive."""
    if part not in tensors and not (scheme.has_act_order and scheme.group_size):
        return None
    group_of = tensors.shaped(part, _INDICES, inputs).long()
    least, most = map(int, group_of.aminmax())
    is_unset = least == most == -1 and not scheme.is_transposed  # compressed-tensors' mark
    if is_unset or group_of.equal(torch.arange(inputs) // (scheme.group_size or inputs)):
        return None
    groups = _count_groups(scheme, inputs)
    if least < 0 or most >= groups:
        tensors.refuse(part, f"names the group {least if least < 0 else most}, but there are only {groups}")
    return group_of
