"""Qwen2 and 2.5, which have biases before attention; Qwen3, which normalises its heads; and Qwen3-MoE."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.architecture import Architecture, MoeConfig
from tune.engine.models.spec.hf_config import HfConfig


def _read(config: HfConfig) -> Architecture:
    config = config.over(vocab_size=151936, intermediate_size=22016, max_position_embeddings=32768, sliding_window=4096)
    model, window = llama.read(config), llama.window(config) * config.flag("use_sliding_window")
    later = range(config.size("max_window_layers", 28, least=0), model.layers)
    return replace(model, window=window, sliding=llama.sliding_layers(config, model, later))


def read_2(config: HfConfig) -> Architecture:
    return replace(_read(config), qkv_bias=True, output_bias=False)


def read_3(config: HfConfig) -> Architecture:
    return replace(_read(config.over(head_dim=128)), head_norms=True)


def read_3_moe(config: HfConfig) -> Architecture:
    config.require(hidden_act="silu")
    model = _read(config.over(hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4))
    step, plain = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers")
    mixture = MoeConfig(
        experts=config.size("num_experts", config.size("num_local_experts", 128)),
        choices=config.size("num_experts_per_tok", 8),
        width=config.size("moe_intermediate_size", 768),
        normalises=config.flag("norm_topk_prob"),
        layers=frozenset(layer for layer in range(step - 1, model.layers, step) if layer not in plain),
    )
    return replace(model, head_norms=True, mixture=mixture, sliding=frozenset(range(model.layers)))
