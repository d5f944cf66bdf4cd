"""Mistral, a Llama with sliding windows; and Mixtral, which has experts in place of each MLP."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import FeedForwardSpec, LayerSpec, MoeSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec

_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL_NAMES = CheckpointNames(
    renames=(
        (r"block_sparse_moe", "mlp"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )
)


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, sliding_window=4096)
    return _model(config, llama.mlp(config), theta=10_000.0)


def read_mixtral(config: HfConfig) -> ModelSpec:
    config.require(hidden_act="silu")
    config = config.with_defaults(**_DEFAULTS, rms_norm_eps=1e-5)
    experts = MoeSpec(
        experts=config.size("num_local_experts", 8),
        experts_per_token=config.size("num_experts_per_tok", 2),
        intermediate_size=llama.mlp(config).intermediate_size,
        normalises=True,
    )
    return replace(_model(config, experts, theta=1e6), names=_MIXTRAL_NAMES)


def _model(config: HfConfig, feed_forward: FeedForwardSpec, theta: float) -> ModelSpec:
    full = LayerSpec(mixer=llama.attention(config, theta), feed_forward=feed_forward, norm=llama.norm(config))
    sliding = replace(full, mixer=replace(full.mixer, window=llama.window(config)))
    is_sliding = llama.is_sliding(config, by_default=range(llama.num_layers(config)))
    return llama.model(config, [sliding if slides else full for slides in is_sliding])
