"""Phi-3, 3.5 and Phi-4-mini: a Llama with sliding windows, and often LongRoPE. Phi-4-mini rotates part of a head.

Their checkpoints join Q, K and V in one tensor, and gate and up in another, which `tensor_names.py` takes apart.
"""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec

_NAMES = CheckpointNames(spellings=((("[qkv]_proj", "qkv_proj"), ("(gate|up)_proj", "gate_up_proj")),))


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    scaling = config.section("rope_scaling")
    if scaling.get("type") in ("su", "yarn"):  # Phi-3's earlier names for LongRoPE
        config = config.with_values(rope_scaling={**scaling.values, "rope_type": "longrope"})
    attention = replace(llama.attention(config, rotated_share=1.0), window=llama.window(config))
    layer = LayerSpec(mixer=attention, feed_forward=llama.mlp(config), norm=llama.norm(config))
    return replace(llama.model(config, [layer] * llama.num_layers(config)), names=_NAMES)
