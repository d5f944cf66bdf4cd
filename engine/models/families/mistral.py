"""Mistral, and Mixtral with its experts."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.architecture import Architecture, MoeConfig
from tune.engine.models.spec.hf_config import HfConfig

_EXPERTS = (
    (r"block_sparse_moe", "mlp"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)


def read(config: HfConfig, theta: float = 10_000.0) -> Architecture:
    config = config.over(
        intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    model = llama.read(config, theta)
    return replace(model, window=llama.window(config), sliding=llama.sliding_layers(config, model, range(model.layers)))


def read_mixtral(config: HfConfig) -> Architecture:
    config.require(hidden_act="silu")
    model = read(config.over(sliding_window=None, rms_norm_eps=1e-5), theta=1e6)
    counts = (config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2))
    return replace(
        model, mixture=MoeConfig(*counts, model.mlp_width, True, frozenset(range(model.layers))), renames=_EXPERTS
    )
