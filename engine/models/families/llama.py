"""Llama 2 to 3.3, and SmolLM2. Most other families are this with a few changes."""

from collections.abc import Iterable

from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.rope import Rope


def read(config: HfConfig, theta: float = 10_000.0) -> Architecture:
    width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    head_size, context_len = config.size("head_dim", width // heads), config.size("max_position_embeddings", 2048)
    rope = Rope.read(config, head_size, context_len, theta)
    return Architecture(
        vocab_size=config.size("vocab_size", 32000),
        width=width,
        mlp_width=config.size("intermediate_size", 11008),
        layers=config.layers("num_hidden_layers", 32),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        context_len=max(context_len, rope.reach),
        tied=config.flag("tie_word_embeddings"),
        dtype=config.dtype,
        eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        is_causal=config.flag("is_causal", True),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        activation=config.activation("hidden_act", "silu"),
    )


def window(config: HfConfig) -> int:
    return config.size("sliding_window", 0, least=0)


def sliding_layers(config: HfConfig, model: Architecture, by_default: Iterable[int]) -> frozenset[int]:
    if not (kinds := config.items("layer_types")):
        return frozenset(by_default)
    if len(kinds) != model.layers or not all(kind in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("its layer_types must be full_attention or sliding_attention, one for each layer")
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
