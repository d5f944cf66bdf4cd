"""GLM-4 MoE, from GLM-4.5 on: DeepSeek's experts, and ordinary attention that rotates half of each head."""

from dataclasses import replace

from tune.engine.models.families import deepseek, llama
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import CheckpointNames, ModelSpec

_DEFAULTS = {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 128,
    "first_k_dense_replace": 1,
}


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    qk_norm = llama.norm(config) if config.flag("use_qk_norm") else None
    attention = replace(llama.attention(config, rotated_share=0.5), qk_norm=qk_norm, output_bias=False)
    return deepseek.model(config, attention, CheckpointNames())
