"""Checkpoints as their makers publish them, where that differs from what transformers saves today."""

import json
import math
import re

import pytest
import torch

from support.families import FAMILIES, save_family, worst_of_prompts
from support.marks import slow
from support.quantized_checkpoints import edit_config, edit_tensors, replace_tensors, tensors_in
from tune.engine import LLM, SamplingParams
from tune.engine.models.loading import checkpoint_files

REMOTE_CODE = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
MLP = {"mlp.gate_proj.weight": torch.zeros(8, 96), "eh_proj.weight": torch.zeros(96, 192)}


def assert_runs_as(llm, model):
    """Also sends a text, so the tokenizer must have loaded, without remote code."""
    assert worst_of_prompts(llm, model, [70]) < 2e-3
    (output,) = llm.generate("hello", SamplingParams(max_tokens=1), use_tqdm=False)
    assert len(output.prompt_token_ids) > 1


OLDER_YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
KIMI = {"model_type": "kimi_k2", "auto_map": REMOTE_CODE, "num_nextn_predict_layers": 0, "rope_parameters": None}
KIMI |= {"rope_theta": 500.0, "rope_scaling": OLDER_YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
NEMOTRON = {"auto_map": REMOTE_CODE, "layers_block_type": None, "hybrid_override_pattern": "ME*M-"}
MINIMAX = {"auto_map": REMOTE_CODE, "rope_parameters": None, "partial_rotary_factor": None, "rotary_dim": 8}
GEMMA4 = {"per_layer_config": None, "global_head_dim": 32}
# A family, the settings that its published config has, and the tensors that it has and does not use.
PUBLISHED = [
    ("deepseek_v3", KIMI, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    slow("deepseek_v3", {"auto_map": REMOTE_CODE}, {f"model.layers.3.{name}": each for name, each in MLP.items()}),
    slow("nemotron_h", NEMOTRON, {"mtp.layers.0.mixer.q_proj.weight": torch.zeros(96, 96)}),
    slow("minimax_m2", MINIMAX, {}),
    slow("granite 4", {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}, {}),
    slow("lfm2", {"layer_types": None, "full_attn_idxs": [1], "block_ff_dim": 72, "tie_embedding": True}, {}),
    slow("qwen3_next", {"layer_types": None, "full_attention_interval": 2}, {"mtp.fc.weight": torch.zeros(96, 192)}),
    slow("gemma4, small", GEMMA4, {"model.layers.4.self_attn.k_proj.weight": torch.zeros(64, 96)}),
]


@pytest.mark.parametrize(("family", "settings", "unused"), PUBLISHED)
def test_older_settings_and_unused_tensors_change_nothing(make_llm, tmp_path, family, settings, unused):
    alternating = {"layer_types": ["linear_attention", "full_attention"] * 2} if family == "qwen3_next" else {}
    model = save_family(tmp_path, family, **alternating)
    edit_config(tmp_path, **settings)
    edit_tensors(tmp_path, unused)
    assert_runs_as(make_llm(tmp_path), model)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_engines")
def test_a_bare_infinity_in_the_config_reaches_every_worker(tmp_path):
    """Mamba-Codestral's config has one, though it is not JSON."""
    model = save_family(tmp_path, "mamba2", time_step_limit=(0.0, math.inf))
    edit_config(tmp_path, time_step_limit=[0.0, math.inf])
    assert "Infinity]" in (tmp_path / "config.json").read_text()
    assert_runs_as(LLM(tmp_path, pipeline=2, cache_memory="16MiB"), model)


@pytest.mark.slow
def test_qwen3_5_has_stacked_experts_and_draft_layers(make_llm, tmp_path):
    model = save_family(tmp_path, "qwen3_5_moe")
    drafting = {"mtp.fc.weight": torch.zeros(96, 192), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.zeros(40, 96)}
    replace_tensors(tmp_path, model.state_dict() | drafting)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors_in(tmp_path)
    assert_runs_as(make_llm(tmp_path), model)


@pytest.mark.slow
def test_qwen3_vls_experts_have_a_column_for_each_output(make_llm, tmp_path):
    model = save_family(tmp_path, "qwen3_vl_moe")
    replace_tensors(
        tmp_path, {name: each.mT if ".experts." in name else each for name, each in model.state_dict().items()}
    )
    assert_runs_as(make_llm(tmp_path), model)


@pytest.mark.slow
def test_kimi_k2_5_has_a_k2_for_its_text_side(make_llm, tmp_path):
    model = save_family(tmp_path, "deepseek_v3")
    text = checkpoint_files.read_config(tmp_path) | KIMI
    whole = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "auto_map": REMOTE_CODE}
    (tmp_path / "config.json").write_text(json.dumps(whole | {"text_config": text, "tie_word_embeddings": False}))
    others = {
        "vision_tower.encoder.blocks.0.wqkv.weight": torch.zeros(6, 2),
        "mm_projector.proj.0.bias": torch.zeros(2),
    }
    replace_tensors(tmp_path, {f"language_model.{name}": each for name, each in tensors_in(tmp_path).items()} | others)
    assert_runs_as(make_llm(tmp_path), model)


@pytest.mark.slow
def test_the_gemma_4_without_encoders_has_the_same_text_side(make_llm, tmp_path, monkeypatch):
    text = {
        name: value
        for name, value in FAMILIES["gemma4, experts"][1]["text_config"].items()
        if not re.search("moe|expert|per_layer", name)
    }
    vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4, "patch_size": 2}
    monkeypatch.setitem(
        FAMILIES, "unified", ("Gemma4Unified", {"text_config": text, "vision_config": vision, "audio_config": {}})
    )
    model = save_family(tmp_path, "unified")
    assert_runs_as(make_llm(tmp_path), model)
