"""The Triton kernels on quantized weights, under the interpreter, against products with the dequantized weights."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from support.marks import slow, slow_except
from support.ops import assert_close
from tune.kernels.device import CPU
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.gpu.weights import packing
from tune.kernels.quantized.format import FP8, INT8, Q4_K, Q5_K, Q6_K, WeightFormat
from tune.kernels.quantized.rounding import to_fp8
from tune.kernels.quantized.rows import QuantizedRows
from tune.kernels.quantized.samples import SAMPLE_FORMATS, random_weight
from tune.kernels.quantized.weight import QuantizedWeight, dense

BY_NAME = {format.name: format for format in SAMPLE_FORMATS}
GPTQ, FP8_GROUPS = BY_NAME["int4 with zero points"], BY_NAME["FP8 in groups"]
RARE_FORMATS = (
    WeightFormat(name="int5 in small groups", bits=5, zero_point=16, group_size=16, scale_type="float16"),
    WeightFormat(name="int6 with offsets", bits=6, group_size=128, scale_type="int8", offsets="offset"),
)
# A weight that was rounded to 16 bits would be off by a hundred times this.
EXACT = 1e-5
ROUNDING = {torch.float32: EXACT, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
ROWS_OF_EACH_TILE = (3, 33, 130)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked


def name_of(value):
    return getattr(value, "name", str(value))


def triton(dtype=torch.bfloat16, **options):
    return TritonBackend(dtype, CPU, 1, **options)


def weight(format, outputs, inputs):
    return random_weight(format, outputs, inputs, torch.default_generator)


def in_act_order(weight):
    return weight.regrouped(torch.randperm(weight.inputs) // weight.format.group_size)


def times(x, parts):
    return (x.double() @ torch.cat([dense(part) for part in parts]).double().T).float()


def assert_multiplies_and_embeds(ops, part, row_counts):
    matrix = ops.matrix([part])
    for rows in row_counts:
        x = torch.randn(rows, part.inputs).to(ops.dtype)
        assert_close(ops.logits(x, matrix), times(x, [part]), EXACT)
    ids = torch.tensor([len(part) - 1, 0, -1, len(part)], dtype=torch.int32)
    assert torch.equal(ops.embed(ids + 7, matrix, first=7), functional.pad(part.dequantize()[ids[:2]], (0, 0, 0, 2)))


@pytest.mark.parametrize("format", SAMPLE_FORMATS + RARE_FORMATS, ids=name_of)
@pytest.mark.parametrize("dtype", slow_except(ROUNDING, quick=[torch.bfloat16]), ids=str)
def test_no_weight_is_rounded_even_in_a_short_last_group(format, dtype):
    row_counts = {torch.bfloat16: ROWS_OF_EACH_TILE, torch.float16: (3,), torch.float32: (3,)}[dtype]
    assert_multiplies_and_embeds(triton(dtype), weight(format, 37 if dtype.itemsize == 2 else 5, 275), row_counts)


@pytest.mark.parametrize("format", [Q5_K, Q6_K, BY_NAME["int8 with zero points"]], ids=name_of)
def test_rows_of_many_blocks_are_packed_in_pieces_that_end_inside_a_panel(format, monkeypatch):
    monkeypatch.setattr(packing, "_WEIGHTS_AT_ONCE", 7 * 1100)
    assert_multiplies_and_embeds(triton(), weight(format, 40, 1100), [2])


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_every_fp8_number_is_widened_exactly(dtype):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)[:, None]
    every = QuantizedWeight(format=FP8, outputs=254, inputs=1, read=lambda a, b: QuantizedRows(codes=codes[a:b]))
    ops = triton(dtype)
    got = ops.logits(torch.ones(1, 1, dtype=dtype), ops.matrix([every]))
    assert torch.equal(got.T, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4"])
def test_every_one_byte_scale_is_read_exactly(name):
    sample = weight(BY_NAME[name], 1, 16)
    scales = torch.arange(256, dtype=torch.uint8).view(sample.read(0, 1).scales.dtype)
    scales = scales[scales.float().isfinite()][None]
    rows = QuantizedRows(
        codes=torch.ones(1, scales.numel() * sample.format.group_size, dtype=torch.uint8), scales=scales
    )
    table, ops = replace(sample, inputs=rows.codes.shape[1], read=lambda *_: rows), triton()
    assert torch.equal(ops.embed(torch.zeros(1, dtype=torch.int32), ops.matrix([table])), table.dequantize())


@pytest.mark.parametrize("format", SAMPLE_FORMATS, ids=name_of)
def test_a_matrix_keeps_its_size(format):
    (run,) = triton().matrix([weight(format, 128, 4096)]).runs
    assert 1 <= 8 * run.weight.size_bytes / (128 * 4096 * format.bits_per_weight) < 1.01


@pytest.mark.parametrize(
    "make",
    [
        lambda: in_act_order(weight(GPTQ, 20, 256)),
        lambda: in_act_order(weight(GPTQ, 20, 384))[:, 100:250],
        lambda: weight(Q4_K, 20, 512)[:, 200:400],
    ],
    ids=["act-order", "a shard of act-order", "a shard that begins inside a block"],
)
def test_codes_meet_the_inputs_that_their_columns_name(make):
    part = make()
    assert part.columns is not None
    assert_multiplies_and_embeds(triton(), part, [3])


def test_the_parts_of_a_matrix_each_have_their_own_format():
    ops, x = triton(), torch.randn(5, 256).bfloat16()
    parts = [
        weight(Q4_K, 21, 256),
        weight(Q4_K, 21, 256),
        weight(Q6_K, 21, 256),
        (torch.randn(21, 256) / 16).bfloat16(),
    ]
    parts += [in_act_order(weight(GPTQ, 21, 256)) for _ in range(2)]
    biases = [torch.randn(21).bfloat16() for _ in parts]
    expected = times(x, parts) + torch.cat(biases)
    assert_close(ops.logits(x, ops.matrix(parts, biases)), expected, EXACT)
    gated = ops.linear(x, ops.matrix(parts[1:3], biases[1:3], gated=True))
    assert_close(gated, functional.silu(expected[:, 21:42]) * expected[:, 42:63], ROUNDING[torch.bfloat16])


def in_fp8(x, group_size):
    groups = x.float().split(min(group_size, 128) or x.shape[1], 1)
    return torch.cat([codes.float() * scale for codes, scale in map(to_fp8, groups)], 1)


@pytest.mark.parametrize(
    "format", [FP8, FP8_GROUPS, *(slow(replace(FP8_GROUPS, group_size=size)) for size in (32, 256))], ids=name_of
)
def test_fp8_tensor_cores_get_activations_that_are_scaled_by_token_or_by_group(format):
    ops, part = triton(torch.float16, has_fp8=True), weight(format, 70, 300)
    matrix = ops.matrix([part])
    for rows in ROWS_OF_EACH_TILE:
        x = (torch.randn(rows, 300) * torch.logspace(0, -2, 300) * torch.rand(rows, 1)).half()
        x[1] = 0
        assert_close(ops.linear(x, matrix), times(in_fp8(x, format.group_size), [part]), 1e-3)
    assert_close(ops.logits(x[:3], matrix), times(x[:3], [part]), EXACT)


def expert_outputs(x, chosen, gate_ups, downs, first, rounded=lambda x: x):
    out = torch.zeros(*chosen.shape, x.shape[1])
    for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        tokens, choices = (chosen == first + index).nonzero(as_tuple=True)
        gate, up = times(rounded(x[tokens]), gate_up).to(x.dtype).float().chunk(2, 1)
        out[tokens, choices] = times(rounded((functional.silu(gate) * up).to(x.dtype)), [down])
    return out.flatten(1)


def run_experts(ops, x, chosen, gate_ups, downs, first):
    gate_up = ops.stack(len(downs), lambda index: gate_ups[index], gated=True)
    return ops.experts(x, chosen, gate_up, ops.stack(len(downs), lambda index: [downs[index]]), first)


def choices(tokens, ids):
    return torch.stack([torch.randperm(ids)[:2] for _ in range(tokens)]).int() - 1


@pytest.mark.parametrize("tokens", [7, slow(30), slow(170)])
def test_experts_differ_in_format_and_columns_between_gate_and_up_and_from_each_other(tokens):
    def shard(outputs, inputs):
        return in_act_order(weight(GPTQ, outputs, 384))[:, :inputs]

    gate_ups = [
        [weight(Q4_K, 40, 72), weight(Q4_K, 40, 72)],
        [shard(40, 72), shard(40, 72)],
        [weight(INT8, 40, 72), (torch.randn(40, 72) / 8).half()],
        [shard(40, 72), weight(Q6_K, 40, 72)],
        [weight(Q4_K, 40, 72), weight(Q4_K, 40, 72)],
    ]
    downs = [weight(Q4_K, 72, 256)[:, first : first + 40] for first in (10, 0, 200, 70, 0)]
    assert len({down.width for down in downs}) == 4
    x, chosen = torch.randn(tokens, 72).half(), choices(tokens, 8)
    chosen[:4] = torch.arange(-1, 7).view(4, 2)
    got = run_experts(triton(torch.float16), x, chosen, gate_ups, downs, 1)
    assert_close(got, expert_outputs(x, chosen, gate_ups, downs, 1), ROUNDING[torch.float16])


def test_act_order_experts_share_one_launch_whatever_their_widths():
    shards = [in_act_order(weight(GPTQ, 8, 512))[:, :256] for _ in range(6)]
    assert len({shard.width for shard in shards}) > 1
    assert len(triton().stack(6, lambda index: [shards[index]]).runs) == 1


@pytest.mark.parametrize("format", [slow(FP8), FP8_GROUPS], ids=name_of)
def test_experts_use_fp8_tensor_cores_too(format):
    gate_ups = [[weight(format, 24, 160) for _ in range(2)] for _ in range(2)]
    downs = [weight(format, 160, 24) for _ in range(2)]
    x, chosen = torch.randn(9, 160).half(), choices(9, 4)
    got = run_experts(triton(torch.float16, has_fp8=True), x, chosen, gate_ups, downs, 0)
    expected = expert_outputs(x, chosen, gate_ups, downs, 0, functools.partial(in_fp8, group_size=format.group_size))
    assert_close(got, expected, ROUNDING[torch.float16])


@pytest.mark.parametrize("format", [FP8, *map(slow, (INT8, Q4_K, FP8_GROUPS))], ids=name_of)
def test_the_self_check_of_a_format_passes_with_room_to_spare(format):
    sizes = selfcheck.Sizes(96, 2, 1, 16, 16, 300, has_experts=True)
    errors = selfcheck.format_errors(triton(has_fp8=True), sizes, format)
    assert errors.keys() == {"embed", "linear", "logits", "experts"}
    assert max(errors.values()) < selfcheck.tolerance_of(format) / 2


@pytest.mark.parametrize("format", [Q4_K, FP8, slow(FP8_GROUPS), slow(GPTQ)], ids=name_of)
def test_a_deterministic_row_does_not_depend_on_its_batch(format):
    ops, x = triton(deterministic=True, has_fp8=True), torch.randn(140, 300).bfloat16()
    matrix = ops.matrix([weight(format, 20, 300)])
    for op in (ops.linear, ops.logits):
        whole = op(x, matrix)
        for rows in (1, 37):
            assert torch.equal(op(x[rows : 2 * rows], matrix), whole[rows : 2 * rows])
