"""Nemotron-H and Nemotron 3. Each layer is one sublayer: Mamba-2, attention without a rope, an MLP, or experts.

The MLPs have no gate, and the router is DeepSeek's.
"""

from dataclasses import replace

from tune.engine.models.families import deepseek, llama, mamba
from tune.engine.models.spec.feed_forward import MlpSpec, MoeSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec
from tune.engine.models.spec.recurrence import Mamba2Spec
from tune.engine.models.spec.sublayer import NormSpec
from tune.kernels.state_layout import ScanShape

_DEFAULTS = {
    "vocab_size": 131072,
    "intermediate_size": 21504,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "num_experts_per_tok": 2,
}
# A kind of layer by its letter in `hybrid_override_pattern`, and by its names in `layers_block_type`.
_MODULES = {
    "M": "mamba",
    "mamba": "mamba",
    "linear_attention": "mamba",
    "*": "self_attn",
    "attention": "self_attn",
    "full_attention": "self_attn",
    "-": "mlp",
    "mlp": "mlp",
    "E": "moe",
    "moe": "moe",
}
_RENAMES = (
    (r"^mtp\..*", ""),
    (r"^(backbone|model)\.", ""),
    (r"^embeddings\.", "embed_tokens."),
    (r"^norm_f\.", "norm."),
    (r"(?<=\d)\.norm\.", ".input_layernorm."),
    (r"\.mixer\.(?=[qkvo]_proj)", ".self_attn."),
    (r"\.mixer\.(?=in_proj|out_proj|conv1d|norm|dt_bias|A_log|D$)", ".mamba."),
    (r"\.mixer\.", ".mlp."),
)
_SPELLING = (("embed_tokens", "embeddings"), (r"\.(self_attn|mamba|mlp)\.", ".mixer."), mamba.IN_PROJ_SPELLING)
_NAMES = CheckpointNames(renames=_RENAMES, spellings=((*_SPELLING, ("^model", "backbone")), _SPELLING))


def read(config: HfConfig) -> ModelSpec:
    config.require(mamba_hidden_act="silu", mlp_bias=False, sliding_window=None)
    config = config.with_defaults(**_DEFAULTS)
    norm = NormSpec(eps=config.number("layer_norm_epsilon", 1e-5))
    mlp = MlpSpec(
        intermediate_size=config.size("intermediate_size"),
        activation=config.activation("mlp_hidden_act", "relu2"),
        gated=False,
    )
    experts = MoeSpec(
        experts=config.size("n_routed_experts", 8),
        expert=replace(mlp, intermediate_size=config.size("moe_intermediate_size", 7688)),
        router=deepseek.router(config),
        latent_size=config.size("moe_latent_size", 0, least=0),
        shared=replace(mlp, intermediate_size=config.size("moe_shared_expert_intermediate_size", 7688)),
    )
    attention = replace(llama.attention(config), rope=None, qkv_bias=False, output_bias=False)
    layers = {
        "mamba": LayerSpec(mixer=_mamba(config, norm), feed_forward=None, norm=norm),
        "self_attn": LayerSpec(mixer=attention, feed_forward=None, norm=norm),
        "mlp": LayerSpec(mixer=None, feed_forward=mlp, norm=norm),
        "moe": LayerSpec(mixer=None, feed_forward=experts, norm=norm),
    }
    listed = config.items("layers_block_type") or list(str(config.get("hybrid_override_pattern", "ME*-")))
    if not listed or not all(isinstance(kind, str) and kind in _MODULES for kind in listed):
        config.refuse("its hybrid_override_pattern must have M, *, - or E for each layer")
    model = llama.model(config, [layers[_MODULES[kind]] for kind in listed])
    return replace(model, names=_NAMES)


def _mamba(config: HfConfig, norm: NormSpec) -> Mamba2Spec:
    """Some settings have an older name, which counts first."""
    scan = ScanShape(
        heads=config.size("mamba_num_heads", 128),
        head_size=config.size("mamba_head_dim", 64),
        groups=config.size("mamba_n_groups", config.size("n_groups", 8)),
        key_size=config.size("ssm_state_size", 128),
    )
    limits = config.get("mamba_dt_limit", config.get("time_step_limit"))
    return Mamba2Spec(
        scan=scan,
        taps=config.size("mamba_d_conv", config.size("conv_kernel", 4)),
        norm=norm,
        step_limits=mamba.step_limits(config.with_values(time_step_limit=limits)),
        bias=config.flag("use_bias"),
        convolution_bias=config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
    )
