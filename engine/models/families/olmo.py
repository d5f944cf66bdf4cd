"""OLMo, whose norms have no weights; and OLMo 2 and 3, whose norms follow the sublayers, and span all heads."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.sublayer import NormSpec

_DEFAULTS = {"vocab_size": 50304, "rms_norm_eps": 1e-5}
_OLMO_3_THETA = 500_000.0
_FULL_PERIOD = 4


def read(config: HfConfig) -> ModelSpec:
    config.require(clip_qkv=None)
    config = config.with_defaults(**_DEFAULTS)
    norm = NormSpec(kind="layer", eps=1e-5, is_learned=False)
    layer = LayerSpec(mixer=llama.attention(config), feed_forward=llama.mlp(config), norm=norm)
    return llama.model(config, [layer] * llama.num_layers(config))


def read_2(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    return llama.model(config, [_layer(config, llama.attention(config))] * llama.num_layers(config))


def read_3(config: HfConfig) -> ModelSpec:
    """Only full attention has its rope stretched."""
    config = config.with_defaults(**_DEFAULTS, sliding_window=4096)
    ropes = config.section("rope_parameters")
    if ropes.get("rope_type", "default") != "default":
        config.refuse("its rope_parameters must say under full_attention which layers have a stretched rope")
    full = llama.attention(config.with_values(rope_parameters=ropes.get("full_attention")), _OLMO_3_THETA)
    local = config.with_values(rope_parameters=ropes.get("sliding_attention"), rope_scaling=None)
    sliding = replace(llama.attention(local, _OLMO_3_THETA), window=llama.window(config))
    by_default = {index for index in range(llama.num_layers(config)) if (index + 1) % _FULL_PERIOD}
    is_sliding = llama.is_sliding(config, by_default)
    return llama.model(config, [_layer(config, sliding if slides else full) for slides in is_sliding])


def _layer(config: HfConfig, attention: AttentionSpec) -> LayerSpec:
    return LayerSpec(
        mixer=replace(attention, qk_norm=llama.norm(config), qk_norm_span="all heads"),
        feed_forward=llama.mlp(config),
        norm=llama.norm(config),
        has_input_norms=False,
        has_output_norms=True,
    )
