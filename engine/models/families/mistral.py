"""Mistral, a Llama with sliding windows; Mixtral, which has experts in place of each MLP; and Ministral 3, whose
queries grow with the position.
"""

from dataclasses import replace

from tune.engine.errors import ConfigError
from tune.engine.models.families import llama
from tune.engine.models.spec.attention import QueryGrowth
from tune.engine.models.spec.feed_forward import FeedForwardSpec, MoeSpec, RouterSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec
from tune.engine.models.spec.rope import rope_settings

_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MIXTRAL_NAMES = CheckpointNames(
    renames=(
        (r"block_sparse_moe", "mlp"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    ),
    spellings=(((r"\.mlp\.", ".block_sparse_moe."), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")), ()),
)
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, sliding_window=4096)
    return _model(config, llama.mlp(config), theta=10_000.0)


def read_mixtral(config: HfConfig) -> ModelSpec:
    config.require(hidden_act="silu")
    config = config.with_defaults(**_DEFAULTS, rms_norm_eps=1e-5)
    experts = MoeSpec(
        experts=config.size("num_local_experts", 8),
        expert=llama.mlp(config),
        router=RouterSpec(experts_per_token=config.size("num_experts_per_tok", 2), normalises=True),
    )
    return replace(_model(config, experts, theta=1e6), names=MIXTRAL_NAMES)


def read_ministral_3(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(
        **_DEFAULTS | {"max_position_embeddings": 262144},
        vocab_size=131072,
        num_hidden_layers=34,
        head_dim=128,
        rms_norm_eps=1e-5,
    )
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config = config.with_values(rope_parameters=_MINISTRAL_ROPE)
    rope = rope_settings(config)
    model = _model(config, llama.mlp(config), theta=10_000.0)
    growth = QueryGrowth(
        rate=rope.number("llama_4_scaling_beta", 0),
        period=rope.size("original_max_position_embeddings", model.context_len),
        context_len=model.context_len,
    )
    layers = (
        replace(each, mixer=replace(each.attention, query_growth=growth)) for each in model.layers if each.attention
    )
    return replace(model, layers=tuple(layers))


def read_3_without_vision(config: HfConfig) -> ModelSpec:
    """Mistral Small 3 has a Mistral for its text side."""
    if not config.get("text_config"):
        config.refuse("it has no text_config")
    text = config.text_side().with_defaults(tie_word_embeddings=True)
    readers = {"mistral": read, "ministral3": read_ministral_3}
    kind = str(text.get("model_type", "mistral"))
    if kind not in readers:
        raise ConfigError(f"a mistral3 model whose text side is {kind!r:.40} is not supported")
    return llama.without_other_modalities(readers[kind](text), "vision_tower", "multi_modal_projector")


def _model(config: HfConfig, feed_forward: FeedForwardSpec, theta: float) -> ModelSpec:
    attention = llama.attention(config, theta)
    full = LayerSpec(mixer=attention, feed_forward=feed_forward, norm=llama.norm(config))
    sliding = replace(full, mixer=replace(attention, window=llama.window(config)))
    is_sliding = llama.is_sliding(config, by_default=range(llama.num_layers(config)))
    return llama.model(config, [sliding if slides else full for slides in is_sliding])
