"""A quantized weight, cut and reordered, against the same cuts of its dequantized matrix."""

from dataclasses import replace

import pytest
import torch

from tune.kernels.quantized.format import FP8, INT8, Q4_K, Q5_K, Q6_K, WeightFormat
from tune.kernels.quantized.rounding import rounded
from tune.kernels.quantized.rows import QuantizedRows
from tune.kernels.quantized.samples import SAMPLE_FORMATS, random_weight
from tune.kernels.quantized.weight import QuantizedWeight, runs_of

GPTQ = WeightFormat(name="GPTQ", bits=4, group_size=128, scale_type="float16", offsets="zero_point")


def weight(format, outputs, inputs):
    return random_weight(format, outputs, inputs, torch.Generator().manual_seed(0))


def test_two_levels_of_scales_follow_the_formula():
    rows = QuantizedRows(
        codes=torch.full((1, 288), 3, dtype=torch.uint8),
        scales=torch.arange(9, dtype=torch.uint8)[None],
        offsets=torch.full((1, 9), 5, dtype=torch.uint8),
        block_scales=torch.tensor([[0.5, 2]]).half(),
        block_offsets=torch.tensor([[-1, -4]]).half(),
        row_scales=torch.tensor([10.0]),
    )
    matrix = QuantizedWeight(format=Q4_K, outputs=1, inputs=288, read=lambda *_: rows).dequantize()
    assert matrix[0, [0, 32, 255, 256]].tolist() == [-50, -35, 55, 280]


def test_k_quants_have_the_sizes_that_llama_cpp_gives_them():
    assert [format.bits_per_weight * 256 / 8 for format in (Q4_K, Q5_K, Q6_K)] == [144, 176, 210]


@pytest.mark.parametrize("format", SAMPLE_FORMATS, ids=lambda format: format.name)
def test_a_shard_is_that_part_of_the_matrix(format):
    whole = weight(format, 9, 800)
    for columns in (slice(None), slice(0, 400), slice(400, None), slice(256, 512), slice(267, 534), slice(799, None)):
        assert torch.equal(whole[2:7, columns].dequantize(), whole.dequantize()[2:7, columns])
    order = torch.tensor([8, 0, 3, 3])
    assert torch.equal(whole.take_rows(order).dequantize(), whole.dequantize()[order])


def test_act_order_keeps_each_code_with_its_scale():
    torch.manual_seed(0)
    stored = weight(GPTQ, 5, 1024)
    rows, group_of = stored.read(0, 5), torch.randperm(1024) // 128
    expected = (
        (rows.codes.float() - rows.zero_points[:, group_of]) * rows.scales[:, group_of] * rows.row_scales[:, None]
    )
    ordered = stored.regrouped(group_of)
    assert (ordered.format, ordered.width) == (GPTQ, 1024)
    assert torch.equal(ordered.dequantize(), expected)
    half = ordered[:, 512:]
    assert torch.equal(half.dequantize(), expected[:, 512:])
    assert half.width < 512 + 8 * 32
    assert stored.regrouped(torch.arange(1024) // 128).columns is None


def test_only_parts_of_one_format_and_order_are_joined():
    plain, shuffled = weight(GPTQ, 2, 256), weight(GPTQ, 2, 256).regrouped(torch.arange(256) % 2)
    parts = [plain, plain, shuffled, replace(shuffled, columns=shuffled.columns.clone()), weight(Q4_K, 2, 256)]
    parts += [torch.zeros(2, 256), torch.zeros(2, 256).half()]
    assert runs_of(parts) == [range(2), range(2, 4), range(4, 5), range(5, 7)]


@pytest.mark.parametrize(("format", "step"), [(INT8, 1 / 254), (FP8, 1 / 28)], ids=["int8", "fp8"])
def test_rounding_at_load_is_within_half_a_step(format, step):
    matrix = torch.randn(40, 70, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, 5, 40)[:, None]
    error = rounded(matrix, format, torch.float32, matrix.device).dequantize() - matrix
    assert 0.9 * step < (error.abs() / matrix.abs().amax(1, keepdim=True)).max() <= 1.001 * step


def test_rows_that_do_not_fit_their_format_never_reach_a_kernel():
    with pytest.raises(ValueError, match="Q4_K needs"):
        list(replace(weight(Q4_K, 4, 256), inputs=512).pieces())
    with pytest.raises(ValueError, match="a group has one of the sizes"):
        WeightFormat(name="odd", bits=4, group_size=48)
