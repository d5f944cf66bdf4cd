"""Qwen2 and 2.5, which have biases on Q, K and V; Qwen3, which normalises each head; and Qwen3-MoE."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import AttentionSpec, LayerSpec, MoeSpec
from tune.engine.models.spec.model import ModelSpec

_DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "sliding_window": 4096}


def read_2(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    return _dense(config, replace(llama.attention(config), qkv_bias=True, output_bias=False))


def read_3(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, head_dim=128)
    return _dense(config, replace(llama.attention(config), qk_norm=llama.norm(config)))


def read_3_moe(config: HfConfig) -> ModelSpec:
    config.require(hidden_act="silu")
    config = config.with_defaults(hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4)
    config = config.with_defaults(**_DEFAULTS)
    attention = replace(llama.attention(config), qk_norm=llama.norm(config), window=_window(config))
    experts = MoeSpec(
        experts=config.size("num_experts", config.size("num_local_experts", 128)),
        experts_per_token=config.size("num_experts_per_tok", 8),
        intermediate_size=config.size("moe_intermediate_size", 768),
        normalises=config.flag("norm_topk_prob"),
    )
    dense = LayerSpec(mixer=attention, feed_forward=llama.mlp(config), norm=llama.norm(config))
    sparse = replace(dense, feed_forward=experts)
    period = config.size("decoder_sparse_step", 1)
    always_dense = config.items("mlp_only_layers")
    layers = [
        sparse if (index + 1) % period == 0 and index not in always_dense else dense
        for index in range(llama.num_layers(config))
    ]
    return llama.model(config, layers)


def _dense(config: HfConfig, attention: AttentionSpec) -> ModelSpec:
    """If windows are on, the layers from `max_window_layers` on have one."""
    full = LayerSpec(mixer=attention, feed_forward=llama.mlp(config), norm=llama.norm(config))
    sliding = replace(full, mixer=replace(attention, window=_window(config)))
    later = range(config.size("max_window_layers", 28, least=0), llama.num_layers(config))
    return llama.model(config, [sliding if slides else full for slides in llama.is_sliding(config, by_default=later)])


def _window(config: HfConfig) -> int:
    return llama.window(config) if config.flag("use_sliding_window") else 0
