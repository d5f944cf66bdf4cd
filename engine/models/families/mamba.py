"""Mamba-2, which has only state-space scans; and Jamba, which mixes the first Mamba with attention and experts."""

import math
from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.feed_forward import MoeSpec, RouterSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec
from tune.engine.models.spec.recurrence import Mamba1Spec, Mamba2Spec
from tune.engine.models.spec.sublayer import NormSpec
from tune.kernels.state_layout import ScanShape

IN_PROJ_SPELLING = (r"\.in_\w+_proj", ".in_proj")  # a checkpoint joins all the projections of a Mamba's input
_MAMBA_2_NAMES = CheckpointNames(
    renames=(
        (r"^backbone\.", ""),
        (r"^embeddings?\.", "embed_tokens."),
        (r"^norm_f\.", "norm."),
        (r"(?<=\d)\.norm\.", ".input_layernorm."),
        (r"\.mixer\.", ".mamba."),
    ),
    spellings=(((r"^model", "backbone"), ("embed_tokens", "embeddings"), (r"\.mamba\.", ".mixer."), IN_PROJ_SPELLING),),
)
_JAMBA_NAMES = CheckpointNames(
    renames=(
        (r"final_layernorm", "norm"),
        (r"pre_ff_layernorm", "post_attention_layernorm"),
        (r"\.feed_forward\.", ".mlp."),
        (r"\.router\.", ".gate."),
    ),
    spellings=(((r"\.mlp\.", ".feed_forward."), IN_PROJ_SPELLING),),
)
_DEFAULT_CONTEXT = 32768  # a scan has no last position, so a recipe may ask for more


def read_2(config: HfConfig) -> ModelSpec:
    config.require(hidden_act="silu")
    config = config.with_defaults(vocab_size=32768, num_hidden_layers=64)
    norm = NormSpec(eps=config.number("layer_norm_epsilon", 1e-5))
    scan = ScanShape(
        heads=config.size("num_heads", 128),
        head_size=config.size("head_dim", 64),
        groups=config.size("n_groups", 8),
        key_size=config.size("state_size", 128),
    )
    mixer = Mamba2Spec(
        scan=scan,
        taps=config.size("conv_kernel", 4),
        norm=norm,
        step_limits=step_limits(config),
        bias=config.flag("use_bias"),
        convolution_bias=config.flag("use_conv_bias", True),
    )
    model = llama.model(config, [LayerSpec(mixer=mixer, feed_forward=None, norm=norm)] * llama.num_layers(config))
    return replace(model, context_len=max(_DEFAULT_CONTEXT, config.max_model_len or 0), names=_MAMBA_2_NAMES)


def read_jamba(config: HfConfig) -> ModelSpec:
    config.require(hidden_act="silu", sliding_window=None)
    config = config.with_defaults(
        vocab_size=65536, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=262144
    )
    size = llama.hidden_size(config)
    has_own_rank = config.get("mamba_dt_rank", "auto") != "auto"
    scan = Mamba1Spec(
        channels=config.size("mamba_expand", 2) * size,
        key_size=config.size("mamba_d_state", 16),
        step_rank=config.size("mamba_dt_rank") if has_own_rank else math.ceil(size / 16),
        taps=config.size("mamba_d_conv", 4),
        norm=llama.norm(config),
        bias=config.flag("mamba_proj_bias"),
        convolution_bias=config.flag("mamba_conv_bias", True),
    )
    attention = replace(llama.attention(config), rope=None)
    mlp = llama.mlp(config)
    router = RouterSpec(experts_per_token=config.size("num_experts_per_tok", 2), normalises=False)
    experts = MoeSpec(experts=config.size("num_experts", 16), expert=mlp, router=router)

    def is_of_kind(index: int, kind: str, period: int, offset: int) -> bool:
        return index % config.size(f"{kind}_layer_period", period) == config.size(
            f"{kind}_layer_offset", offset, least=0
        )

    layers = (
        LayerSpec(
            mixer=attention if is_of_kind(index, "attn", period=8, offset=4) else scan,
            feed_forward=experts if experts.experts > 1 and is_of_kind(index, "expert", period=2, offset=1) else mlp,
            norm=llama.norm(config),
        )
        for index in range(llama.num_layers(config))
    )
    return replace(llama.model(config, layers), names=_JAMBA_NAMES)


def step_limits(config: HfConfig) -> tuple[float, float]:
    """Returns the bounds of a Mamba-2's step sizes. transformers saves infinity as an object, since JSON has none."""
    limits = config.get("time_step_limit", (0, math.inf))
    listed = limits if isinstance(limits, list | tuple) else ()
    bounds = [math.inf if each == {"__float__": "Infinity"} else each for each in listed]
    if len(bounds) != 2 or not all(type(each) in (int, float) for each in bounds) or not 0 <= bounds[0] <= bounds[1]:
        config.refuse("its time_step_limit must be a lower and an upper bound")
    return float(bounds[0]), float(bounds[1])
