"""Checkpoints that compressed-tensors writes, against its own dequantizer and transformers."""

import pytest
import torch

from support.families import scored
from support.marks import slow_except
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
    tensors_in,
    transformers_model,
)
from tune.engine import LLM

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")

PROMPT = random_prompt(9)
# Backends round activations to 8 bits, which transformers does not. One matrix read wrongly gives an error near 1.
FROM_TRANSFORMERS = 0.08
FROM_REFERENCE = 0.03
ROUTER = r"re:.*\.gate$"
BY_CHANNEL = {"strategy": "channel", "group_size": None}
# By name: a preset, changes to it, and the bits that a weight then takes with bfloat16 scales.
SCHEMES = {
    "W4A16": ("W4A16", {"group_size": 32}, 4.5),
    "W4A16, asymmetric": ("W4A16_ASYM", {"group_size": 32}, 4.75),
    "W4A16, by channel": ("W4A16", BY_CHANNEL, 4 + 16 / 256),
    "W4A16, groups of 48": ("W4A16_ASYM", {"group_size": 48}, 5.5),
    "W4A16, asymmetric by tensor": ("W4A16_ASYM", {"strategy": "tensor", "group_size": None}, 4 + 24 / 256),
    "W8A16": ("W8A16", {"group_size": 32}, 8.5),
    "W8A16, by channel": ("W8A16", BY_CHANNEL, 8),
    "W8A16, asymmetric by channel": ("W8A16", BY_CHANNEL | {"symmetric": False}, 8 + 24 / 256),
    "W2A16": ("W2A16", {"group_size": 16}, 5),
    "W3A16, asymmetric": ("W3A16", {"group_size": 32, "symmetric": False}, 4.75),
    "W5A16": ("W5A16", {"group_size": 32}, 5.5),
    "W6A16, asymmetric": ("W6A16", {"group_size": 96, "symmetric": False}, 6.75),
    "W7A16, by channel": ("W7A16", BY_CHANNEL, 8),
    "W4AFP8": ("W4AFP8", {"group_size": 32}, 4.5),
    "W8A8": ("W8A8", {}, 8),
    "W8A8, asymmetric": ("W8A8", {"symmetric": False}, 8 + 24 / 256),
    "FP8": ("FP8", {}, 8),
    "FP8, by channel": ("FP8_DYNAMIC", {}, 8),
    "FP8, by block": ("FP8_BLOCK", {}, 8 + 16 / 128),
    "NVFP4": ("NVFP4", {}, 4.5),
    "MXFP4": ("MXFP4", {}, 4.25),
    "MXFP8": ("MXFP8", {}, 8.25),
}


def int4(*targets):
    return group("W4A16_ASYM", *targets, group_size=32)


def assert_same_logits(make_llm, folder, expected):
    native, reference = (
        last_logits(make_llm(folder, backend=backend, dtype="float32"), PROMPT) for backend in ("native", "reference")
    )
    assert relative_error(native, reference) < FROM_REFERENCE
    wanted = transformers_model(folder, expected)(torch.tensor([PROMPT])).logits[0, -1]
    assert relative_error(native, wanted) < FROM_TRANSFORMERS


def assert_as_planned(folder, formats):
    spec, _ = open_weights(folder)
    assert {name: spec.quantization.format_of(name) for name in formats} == formats


@pytest.mark.parametrize("name", slow_except(SCHEMES, quick=["W4A16, asymmetric", "W8A8", "FP8, by block", "NVFP4"]))
def test_weights_are_the_librarys_at_their_own_size_and_give_its_logits(tmp_path, make_llm, name):
    preset, changes, bits = SCHEMES[name]
    folder = tmp_path / "model"
    expected = save_compressed(folder, [group(preset, **changes)], dtype=torch.bfloat16, **SIZES)
    formats = assert_same_weights(folder, expected, rtol=3e-7 if name == "NVFP4" else 0)  # float32 in another order
    assert {format.bits_per_weight for name, format in formats.items() if "_proj" in name} == {bits}
    assert_as_planned(folder, formats)
    assert_same_logits(make_llm, folder, expected)


def test_groups_are_chosen_by_name_then_pattern_then_class(tmp_path, make_llm):
    groups = [
        int4(),
        group("FP8_DYNAMIC", "re:.*(k|up)_proj"),
        group("MXFP4", "model.layers.1.mlp.up_proj"),
        group("W8A16", "Embedding", group_size=32),
    ]
    folder = tmp_path / "model"
    expected = save_compressed(folder, groups, ignore=[r"re:model\.layers\.0\.self_attn\.[qk]"], **SIZES)
    formats = assert_same_weights(folder, expected)
    assert {format and format.name for format in formats.values()} == {None, "int4", "int8", "FP8", "MXFP4"}
    assert formats["lm_head.weight"] and formats["model.embed_tokens.weight"]
    assert_as_planned(folder, formats)
    assert_same_logits(make_llm, folder, expected)


FAMILIES = {
    "phi3": (["re:.*0.self_attn.qkv_proj"], SIZES),
    "bloom": (["re:.*h.1.mlp.dense_4h"], {}),
    "qwen2": (["re:.*1.mlp.gate_proj"], SIZES),
    "qwen3": (["re:.*1.mlp.gate_proj"], SIZES),
    "mixtral": ([ROUTER, "re:.*layers.0.*w2"], SIZES),
    "qwen3_moe": (["model.layers.0.mlp.gate", ROUTER, "re:.*experts.*up_proj"], SIZES | {"moe_intermediate_size": 96}),
    "gemma3 with vision": (["re:.*vision_tower", "re:.*down_proj", "re:language_model.model.layers.1.self_attn"], {}),
}


@pytest.mark.parametrize("family", slow_except(FAMILIES, quick=["phi3", "mixtral"]))
def test_a_family_is_read_under_its_own_names(tmp_path, make_llm, family):
    ignore, sizes = FAMILIES[family]
    folder = tmp_path / "model"
    expected = save_compressed(folder, [int4()], ["lm_head", *ignore], family, **sizes)
    formats = assert_same_weights(folder, expected)
    assert {bool(format) for name, format in formats.items() if "_proj" in name} == {False, True}
    assert_as_planned(folder, formats)
    assert_same_logits(make_llm, folder, expected)


@pytest.mark.parametrize(("preset", "scale"), [("FP8", "weight_scale"), ("NVFP4", "weight_global_scale")])
def test_joined_projections_keep_a_scale_each(tmp_path, preset, scale):
    expected = save_compressed(tmp_path, [group(preset)], **SIZES)
    tensors = tensors_in(tmp_path)
    changes = {}
    for joined, names in {"self_attn.qkv": "qkv", "mlp.gate_up": ("gate", "up")}.items():
        modules = [f"model.layers.0.{joined.partition('.')[0]}.{name}_proj" for name in names]
        assert len({float(tensors[f"{module}.{scale}"]) for module in modules}) > 1
        for part in [name.rpartition(".")[2] for name in tensors if name.startswith(f"{modules[0]}.")]:
            changes[f"model.layers.0.{joined}_proj.{part}"] = torch.cat([tensors[f"{each}.{part}"] for each in modules])
            changes |= {f"{each}.{part}": None for each in modules}
    edit_tensors(tmp_path, changes)
    assert_same_weights(tmp_path, expected, rtol=3e-7)


@pytest.mark.slow
def test_a_tied_model_runs_with_the_quantized_head_that_its_file_holds(tmp_path, make_llm):
    folder = tmp_path / "model"
    expected = save_compressed(folder, [int4()], ignore=[], **SIZES)
    wanted = transformers_model(folder, expected)(torch.tensor([PROMPT])).logits[0, -1]
    edit_config(folder, tie_word_embeddings=True)
    assert relative_error(last_logits(make_llm(folder), PROMPT), wanted) < FROM_TRANSFORMERS


@pytest.mark.slow
def test_a_quantized_router_runs_dequantized(tmp_path, make_llm):
    folder = tmp_path / "model"
    expected = save_compressed(folder, [group("W8A8")], family="mixtral", **SIZES)
    assert "model.layers.0.block_sparse_moe.gate.weight_scale" in tensors_in(folder)
    assert_same_logits(make_llm, folder, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_engines")
@pytest.mark.parametrize(
    ("family", "name"), [("phi3", "W4A16, asymmetric"), ("mixtral", "FP8, by block"), ("mistral", "NVFP4")]
)
def test_two_ranks_may_split_a_group(tmp_path, family, name):
    preset, changes, _ = SCHEMES[name]
    folder = tmp_path / "model"
    expected = save_compressed(folder, [group(preset, **changes)], [ROUTER], family, **SIZES)
    (output,) = scored(LLM(folder, tensor=2, cache_memory="16MiB"), [PROMPT], new_tokens=1)
    wanted = transformers_model(folder, expected)(torch.tensor([PROMPT])).logits[0].log_softmax(1).tolist()
    positions = zip(output.prompt_logprobs[1:], wanted, strict=False)
    errors = [abs(got.logprob - row[token]) for found, row in positions for token, got in found.items()]
    assert torch.tensor(errors).median() < 0.08
