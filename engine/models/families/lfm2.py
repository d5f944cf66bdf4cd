"""LFM2: short convolutions, with a layer of attention among them now and then."""

import math
from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec
from tune.engine.models.spec.recurrence import ShortConvolutionSpec
from tune.engine.models.spec.sublayer import NormSpec

_DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "tie_word_embeddings": True,
}
_SPELLING = (
    (r"\.o_proj", ".out_proj"),
    (r"in_[bcx]_proj", "in_proj"),
    (r"mlp\.gate_proj", "feed_forward.w1"),
    (r"mlp\.down_proj", "feed_forward.w2"),
    (r"mlp\.up_proj", "feed_forward.w3"),
)
_NAMES = CheckpointNames(
    renames=(
        (r"embedding_norm", "norm"),
        (r"operator_norm", "input_layernorm"),
        (r"ffn_norm", "post_attention_layernorm"),
        (r"self_attn\.out_proj", "self_attn.o_proj"),
        (r"\.([qk])_layernorm", r".\1_norm"),
        (r"feed_forward\.w1", "mlp.gate_proj"),
        (r"feed_forward\.w2", "mlp.down_proj"),
        (r"feed_forward\.w3", "mlp.up_proj"),
    ),
    spellings=(_SPELLING,),
)


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    norm = NormSpec(eps=config.number("norm_eps", 1e-5))
    attention = replace(llama.attention(config, theta=1e6), qk_norm=norm)
    convolution = ShortConvolutionSpec(
        channels=llama.hidden_size(config), taps=config.size("conv_L_cache", 3), bias=config.flag("conv_bias")
    )
    count = llama.num_layers(config)
    attending = range(count) if config.get("full_attn_idxs") is None else config.items("full_attn_idxs")
    if kinds := config.kinds("layer_types", count, ("conv", "full_attention")):
        attending = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    mlp = MlpSpec(intermediate_size=_intermediate_size(config))
    mixers = (attention if index in attending else convolution for index in range(count))
    model = llama.model(config, (LayerSpec(mixer=mixer, feed_forward=mlp, norm=norm) for mixer in mixers))
    return replace(model, tied=config.flag("tie_embedding", model.tied), names=_NAMES)


def _intermediate_size(config: HfConfig) -> int:
    """The config may give the size of an MLP without a gate, from which that of the gated one is worked out."""
    size = config.size("block_ff_dim", config.size("intermediate_size", 12288))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    size = max(2 * size // 3, 1)
    if config.values.get("block_ffn_dim_multiplier", 1) is None:
        return size
    multiple = config.size("block_multiple_of", 256)
    return max(math.ceil(int(config.number("block_ffn_dim_multiplier", 1) * size) / multiple), 1) * multiple
