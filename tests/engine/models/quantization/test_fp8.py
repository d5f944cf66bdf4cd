"""FP8 checkpoints, against transformers' quantizer and dequantizer."""

import pytest
import torch

from support.marks import slow
from support.models import last_logits, random_prompt
from support.quantized_checkpoints import (
    SIZES,
    assert_same_weights,
    edit_config,
    edit_tensors,
    group,
    open_weights,
    relative_error,
    save_compressed,
    save_fp8,
    transformers_model,
)
from tune.engine import ConfigError

PROMPT = random_prompt(9)
EXPERTS = SIZES | {"family": "qwen3_moe", "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    "options",
    [
        EXPERTS | {"stacked": True},
        slow(EXPERTS),
        slow(SIZES | {"settings": {"weight_block_size": None}}),
        slow(SIZES | {"settings": {"weight_block_size": (16, 96)}}),
        slow(SIZES | {"settings": {"scale_fmt": "ue8m0"}, "family": "phi3"}),
    ],
    ids=["stacked experts", "separate experts", "by tensor", "oblong blocks", "powers of two"],
)
def test_weights_and_logits_are_those_of_transformers(tmp_path, make_llm, options):
    folder = tmp_path / "model"
    expected = save_fp8(folder, **options)
    formats = assert_same_weights(folder, expected)
    assert all(bool(format) == ("_proj" in name) for name, format in formats.items())
    wanted = transformers_model(folder, expected)(torch.tensor([PROMPT])).logits[0, -1]
    for backend in ("native", "reference"):
        assert relative_error(last_logits(make_llm(folder, backend=backend), PROMPT), wanted) < 0.08


@pytest.mark.parametrize(
    ("preset", "settings", "calibrated"),
    [
        ("FP8_DYNAMIC", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "mlp.up_proj.input_scale_ub"),
        ("FP8", {"quant_method": "fp8", "activation_scheme": "static"}, "self_attn.kv_scale"),
    ],
)
def test_other_methods_store_the_same_tensors(tmp_path, preset, settings, calibrated):
    expected = save_compressed(tmp_path, [group(preset)], **SIZES)
    edit_config(tmp_path, quantization_config=settings)
    edit_tensors(tmp_path, {f"model.layers.0.{calibrated}": torch.ones(())})
    assert_same_weights(tmp_path, expected)


def test_the_file_decides_what_is_quantized(tmp_path):
    expected = save_compressed(tmp_path, [group("FP8")], ignore=["re:.*o_proj"], **SIZES)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "ignored_layers": ["mlp"]})
    formats = assert_same_weights(tmp_path, expected)
    assert formats["lm_head.weight"] and formats["model.layers.0.mlp.up_proj.weight"]
    assert not formats["model.layers.0.self_attn.o_proj.weight"]


def test_a_stack_of_too_few_experts_is_refused(tmp_path):
    save_fp8(tmp_path, stacked=True, **EXPERTS)
    edit_tensors(tmp_path, {"model.layers.0.mlp.experts.down_proj_scale_inv": lambda scales: scales[1:]})
    with pytest.raises(ConfigError, match=r"down_proj_scale_inv has shape \(6, 3, 2\), but there are 7 experts"):
        open_weights(tmp_path)


def test_gpt2s_transposed_projections_are_refused(tmp_path):
    save_fp8(tmp_path, "gpt2")
    with pytest.raises(ConfigError, match="c_proj is a Conv1D in FP8"):
        open_weights(tmp_path)
