"""MiniMax M2: DeepSeek's router, a rope on part of each head, and norms over all heads of the queries and the keys."""

from dataclasses import replace

from tune.engine.models.families import deepseek, llama, mistral
from tune.engine.models.spec.feed_forward import MoeSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec

_DEFAULTS = {
    "torch_dtype": "bfloat16",  # the published configs name none
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196608,
}
_NAMES = replace(mistral.MIXTRAL_NAMES, renames=(*mistral.MIXTRAL_NAMES.renames, (r"mlp\.e_score", "mlp.gate.e_score")))


def read(config: HfConfig) -> ModelSpec:
    config.require(hidden_act="silu", use_qk_norm=True, qk_norm_type="per_layer", use_routing_bias=True)
    config = config.with_defaults(**_DEFAULTS)
    head_size = config.size("head_dim")
    attention = llama.attention(config, theta=5e6, rotated_share=config.size("rotary_dim", head_size) / head_size)
    attention = replace(attention, qk_norm=llama.norm(config), qk_norm_span="all heads")
    experts = MoeSpec(
        experts=config.size("num_local_experts", 256), expert=llama.mlp(config), router=deepseek.router(config)
    )
    layer = LayerSpec(mixer=attention, feed_forward=experts, norm=llama.norm(config))
    return replace(llama.model(config, [layer] * llama.num_layers(config)), names=_NAMES)
