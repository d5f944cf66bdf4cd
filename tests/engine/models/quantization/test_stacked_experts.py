"""Quantized tensors that hold all of a layer's experts: gpt-oss's MXFP4, and those with a column for each output."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.families import FAMILIES, save_family
from support.marks import slow
from support.quantized_checkpoints import (
    assert_same_weights,
    edit_config,
    edit_tensors,
    median_error,
    open_weights,
    replace_tensors,
    save_fp8,
    tensors_in,
    transformers_model,
)
from tune.engine import LLM, ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")
STACKS = ("experts.gate_up_proj", "experts.down_proj")
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def save_gpt_oss(folder, settings, stored_as):
    """Gives the experts random FP4 codes, and returns what transformers makes of them.

    `stored_as` takes their blocks and exponents, and returns tensors by suffix. As in the real models, the experts'
    width is the hidden size, and an odd number of groups.
    """
    save_family(folder, "gpt_oss", intermediate_size=96)
    expected = tensors_in(folder)
    stored = dict(expected)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in expected if name.endswith(STACKS)]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        exponents = torch.randint(121, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        expected[name] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
        stored |= {name + suffix: tensor for suffix, tensor in stored_as(blocks, exponents).items()}
    replace_tensors(folder, stored)
    edit_config(folder, quantization_config=settings)
    return expected


def as_published(blocks, exponents):
    return {"_blocks": blocks, "_scales": exponents}


def as_modelopts_nvfp4(blocks, exponents):
    """It has groups of 16, and transposes codes and scales back to how the floats lay."""
    scales = (2.0 ** (exponents.float() - 120)).repeat_interleave(2, 2).to(torch.float8_e4m3fn)
    whole = {"_weight_scale_2": torch.tensor(2.0**-7), "_input_scale": torch.tensor(1.0)}
    return {"": blocks.flatten(2).mT, "_weight_scale": scales.mT} | whole


NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": MXFP4["modules_to_not_convert"]}


@pytest.mark.parametrize(
    ("settings", "stored_as"), [(MXFP4, as_published), slow(NVFP4, as_modelopts_nvfp4)], ids=["MXFP4", "NVFP4"]
)
def test_gpt_oss_has_the_weights_and_logits_of_transformers(make_llm, tmp_path, settings, stored_as):
    folder = tmp_path / "model"
    expected = save_gpt_oss(folder, settings, stored_as)
    formats = assert_same_weights(folder, expected)
    assert all(bool(format) == (".experts." in name) for name, format in formats.items())
    spec, _ = open_weights(folder)
    assert {name: spec.quantization.format_of(name) for name in formats} == formats
    model = transformers_model(folder, expected)
    for backend in ("native", "reference"):
        assert median_error(make_llm(folder, backend=backend), model) < 0.05


@pytest.mark.slow
@pytest.mark.usefixtures("forked_engines")
def test_two_ranks_may_split_a_group_of_gpt_oss(tmp_path):
    folder = tmp_path / "model"
    model = transformers_model(folder, save_gpt_oss(folder, MXFP4, as_published))
    assert median_error(LLM(folder, tensor=2, cache_memory="16MiB"), model) < 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [(None, r"lacks the tensor \S+down_proj\.weight_scale"), (lambda scales: scales[:, :, 1:], r"has shape \(96, 2\)")],
)
def test_blocks_without_their_scales_are_refused(tmp_path, change, message):
    save_gpt_oss(tmp_path, MXFP4, as_published)
    edit_tensors(tmp_path, {"model.layers.1.mlp.experts.down_proj_scales": change})
    with pytest.raises(ConfigError, match=message):
        open_weights(tmp_path)


def test_floats_that_lie_transposed_stay_so_among_quantized_matrices(tmp_path):
    """The experts of gpt-oss are no Linear modules, so many tools pass them over."""
    expected = save_fp8(tmp_path, "gpt_oss", intermediate_size=96)
    floats = {name: each for name, each in expected.items() if name.endswith(STACKS)}
    edit_tensors(tmp_path, floats | {f"{name}_scale_inv": None for name in floats})
    formats = assert_same_weights(tmp_path, expected)
    assert all(bool(format) == ("self_attn" in name) for name, format in formats.items())


@pytest.mark.parametrize("is_transposed", [True, slow(False)])
def test_qwen3_vls_fp8_experts_may_lie_either_way_round(tmp_path, is_transposed):
    text = FAMILIES["qwen3_vl_moe"][1]["text_config"] | {"moe_intermediate_size": 64, "intermediate_size": 64}
    expected = save_fp8(tmp_path, "qwen3_vl_moe", stacked=True, text_config=text)
    if is_transposed:
        edit_tensors(tmp_path, {name: lambda each: each.mT for name in tensors_in(tmp_path) if ".experts." in name})
    formats = assert_same_weights(tmp_path, expected)
    assert all(format for name, format in formats.items() if ".experts." in name)


def test_granites_experts_have_a_scale_for_each_row(tmp_path):
    save_family(tmp_path, "granite 4")
    expected = tensors_in(tmp_path)
    for name in [name for name in expected if "moe" in name and name.endswith("_linear.weight")]:
        scales = expected[name].abs().amax(2, keepdim=True) / 448
        codes = (expected[name] / scales).to(torch.float8_e4m3fn)
        expected[name] = codes.float() * scales
        edit_tensors(tmp_path, {name: codes, f"{name}_scale": scales})
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {"group_0": {"targets": ["re:.*block_sparse_moe.*_linear"], "weights": weights}}
    edit_config(
        tmp_path,
        quantization_config={
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": groups,
        },
    )
    formats = assert_same_weights(tmp_path, expected)
    assert all(bool(format) == (".experts." in name) for name, format in formats.items())
    spec, _ = open_weights(tmp_path)
    assert {name: spec.quantization.format_of(name) for name in formats} == formats
