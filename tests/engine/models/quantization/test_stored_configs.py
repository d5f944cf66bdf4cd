"""What a quantization config alone decides: each matrix's format, and what is refused before weights are fetched."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from support.families import FAMILIES, save_family
from support.marks import slow_except
from support.models import last_logits
from support.quantized_checkpoints import SIZES, edit_config, edit_tensors, tensors_in
from tune.engine import ConfigError
from tune.engine.models import families
from tune.engine.models.loading import checkpoint_files
from tune.engine.models.quantization.stored.module_names import module_of
from tune.engine.models.spec.tensor_names import slices_of

LLAMA = {"model_type": "llama", "num_hidden_layers": 12}
MODULES = [
    "model.embed_tokens",
    "lm_head",
    "model.layers.1.self_attn.q_proj",
    "model.layers.1.mlp.gate_proj",
    "model.layers.10.self_attn.q_proj",
]


def compressed(format="pack-quantized", weights=None, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | (weights or {})}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | others


def transform(location):
    return {"config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


def quantization_of(settings, config=LLAMA):
    return families.read(config | {"quantization_config": settings}).quantization


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
# Settings, and the bits that they give each of MODULES.
BITS = [
    (FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.gate"]}, [16, 16, 8, 8, 8]),
    (FP8 | {"modules_to_not_convert": ["model.layers.1"]}, [16, 16, 16, 16, 8]),
    (FP8 | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, [16, 16, 16, 8, 16]),
    (FP8 | {"modules_to_convert": ["embed_tokens"]}, [8, 16, 8, 8, 8]),
    ({"quant_method": "awq", "version": "GEMM", "modules_to_not_convert": ["q_proj"]}, [16, 16, 16, 4, 16]),
    (GPTQ | {"lm_head": True, "dynamic": {r"-:.*\.10\.": {}, "+:.*q_proj": {"bits": 8}}}, [16, 4, 8, 4, 16]),
    (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]}, [16, 16, 4, 16, 4]),
    ({"quant_method": "auto-round", "extra_config": {".*mlp.*": {"bits": 8}, "lm_head": {}}}, [16, 4, 4, 8, 4]),
    (compressed(transform_config=transform("weight_input"), sparsity_config={"format": "dense"}), [16, 4, 4, 4, 4]),
    ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.self_attn*"]}, [16, 4, 16, 4, 4]),
    (MIXED | {"quantized_layers": {"model.layers.1.mlp": {"quant_algo": "FP8"}}}, [16, 16, 16, 8, 16]),
]


@pytest.mark.parametrize(("settings", "bits"), BITS)
def test_the_config_says_which_matrices_stay_wide(settings, bits):
    formats = [quantization_of(settings).format_of(f"{module}.weight") for module in MODULES]
    assert [format.bits if format else 16 for format in formats] == bits


@pytest.mark.parametrize("family", slow_except(FAMILIES, quick=["gpt2"]))
def test_a_matrix_is_looked_up_under_the_name_that_transformers_saves(tmp_path, family):
    save_family(tmp_path, family)
    spec = families.read(checkpoint_files.read_config(tmp_path))
    for stored_name in tensors_in(tmp_path):
        for name in slices_of(stored_name, spec):
            module = module_of(name, spec)
            is_quantizable = name.endswith(("_proj.weight", "embed_tokens.weight", "per_layer.weight", "head.weight"))
            assert stored_name.removesuffix(".weight") in module.names if is_quantizable else module is None


def test_weights_that_grow_in_memory_are_named():
    assert quantization_of(GPTQ).notes == ()
    assert quantization_of(GPTQ | {"bits": 3}).notes == ("The 3-bit weights take 4 bits in memory.",)


def test_only_awq_and_gptq_quantize_gpt2s_projections():
    name = "model.layers.0.mlp.up_proj.weight"
    assert quantization_of(GPTQ, {"model_type": "gpt2"}).format_of(name)
    assert not quantization_of(compressed(), {"model_type": "gpt2"}).format_of(name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"quant_method": "mxfp4"}, "quant_method 'mxfp4' is not supported"),
        ({"bits": 4, "group_size": 64}, "its config names no quant_method"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ's packing 'gemv' is not supported"),
        ({"quant_method": "awq", "bits": 8}, "AWQ with 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's packing 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "GPTQ's packing 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 5}}}, "GPTQ with 5 bits"),
        (GPTQ | {"group_size": 24}, "int4 in groups of 24 is not supported"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ | {"rotation": "hadamard"}, "its rotation adds a step"),
        (GPTQ | {"dynamic": {"-:(": {}}}, r"'\(' is not a regular expression"),
        (GPTQ | {"dynamic": {"-:((a{999}){999}){999}": {}}}, "repeats too much"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "packing_format 'auto_round:mlx'"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size must be a list of two sizes"),
        (FP8 | {"modules_to_not_convert": [1]}, "modules_to_not_convert must be a list of names"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("dense"), "format 'dense'"),
        (compressed(weights={"type": "float", "num_bits": 6}), "type float with 6 bits"),
        (compressed(weights={"num_bits": 16}), "weights of 16 bits"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse format 'sparse-24-bitmask'"),
        (compressed(transform_config=transform("input")), "transform 'R4' in transform_config rotates activations"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo 'W4A16_AWQ'"),
        ({"quant_method": "modelopt"}, "it has no quant_algo"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "NVFP4_SVD"}}}, "quant_algo 'NVFP4_SVD'"),
    ],
)
def test_what_cannot_run_is_refused_by_name_with_a_remedy(settings, message):
    with pytest.raises(ConfigError, match=f"the model is quantized in a way .*{message}.* the 16-bit original"):
        quantization_of(settings)


@pytest.mark.slow
def test_a_pattern_that_never_finishes_is_refused():
    quantization = quantization_of(GPTQ | {"dynamic": {r"-:(.|.|..|\w)+(?<=x)\1\d": {}}})
    with pytest.raises(ConfigError, match="takes too long"):
        quantization.format_of("model.layers.10.self_attn.q_proj.weight")


def test_a_value_of_any_type_is_read_or_refused_clearly():
    chooser = random.Random(0)
    configs = [json.loads(file.read_text()) for file in sorted(Path(__file__).parent.glob("written/*/config.json"))]
    examples = [*(each["quantization_config"] for each in configs), *(settings for settings, _ in BITS)]
    refused = 0
    for _ in range(1500):
        settings = place = copy.deepcopy(chooser.choice(examples))
        key = chooser.choice(list(place))
        while isinstance(place[key], dict) and place[key] and chooser.random() < 0.8:
            place = place[key]
            key = chooser.choice(list(place))
        place[key] = chooser.choice([None, True, -1, 0, 1.5, 1 << 70, "", "x" * 999, [], [[]], [{}], {}, {"": 1}])
        try:
            if quantization := quantization_of(settings):
                quantization.format_of(f"{chooser.choice(MODULES)}.weight")
        except ConfigError as error:
            assert len(str(error)) < 500
            refused += 1
    assert 300 < refused < 1200


def test_a_checkpoint_with_only_kv_scales_is_an_ordinary_one(tmp_path, make_llm):
    save_family(tmp_path, "mistral", **SIZES)
    expected = last_logits(make_llm(tmp_path), [2, 3])
    edit_config(tmp_path, quantization_config=compressed("dense", config_groups={}, kv_cache_scheme={"num_bits": 8}))
    edit_tensors(tmp_path, {"model.layers.0.self_attn.k_scale": expected[:1]})
    assert families.read(checkpoint_files.read_config(tmp_path)).quantization is None
    assert last_logits(make_llm(tmp_path), [2, 3]).equal(expected)


def test_formats_are_known_without_torch():
    code = (
        "import sys; from tune.engine.models import families; "
        f"found = families.read({LLAMA | {'quantization_config': GPTQ}}).quantization; "
        f"print(found.name, found.format_of('{MODULES[2]}.weight').bits, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["GPTQ", "int4", "4", "False"]
