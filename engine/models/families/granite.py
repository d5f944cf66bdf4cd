"""Granite: a Llama with four multipliers. Granite 4 mixes Mamba-2 with attention, and may have experts."""

from collections.abc import Iterable
from dataclasses import replace

from tune.engine.models.families import llama, mamba
from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.feed_forward import FeedForwardSpec, MlpSpec, MoeSpec, RouterSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, EmbeddingSpec, ModelSpec, Renames
from tune.engine.models.spec.recurrence import Mamba2Spec
from tune.engine.models.spec.sublayer import MixerSpec
from tune.kernels.state_layout import ScanShape

_RENAMES = (
    (r"block_sparse_moe\.input_linear\.weight", "mlp.experts.gate_up_proj"),
    (r"block_sparse_moe\.output_linear\.weight", "mlp.experts.down_proj"),
    (r"block_sparse_moe\.router\.(layer\.)?", "mlp.gate."),
    (r"block_sparse_moe\.", "mlp."),
    (r"\.input_linear\.", ".gate_up_proj."),
    (r"\.output_linear\.", ".down_proj."),
)
_EXPERTS_SPELLINGS: tuple[Renames, ...] = (
    (
        (r"mlp\.experts\.\d+\.(gate|up)_proj", "block_sparse_moe.input_linear"),
        (r"mlp\.experts\..*", "block_sparse_moe.output_linear"),
    ),
    ((r"mlp\.experts", "block_sparse_moe.experts"),),
)
_SPELLING_IN_4 = (
    (r"\.mlp\.(shared_experts\.)?(gate|up)_proj", ".shared_mlp.input_linear"),
    (r"\.mlp\.(shared_experts\.)?down_proj", ".shared_mlp.output_linear"),
    mamba.IN_PROJ_SPELLING,
)
_KINDS = {"mamba": False, "linear_attention": False, "attention": True, "full_attention": True}  # whether it attends


def read(config: HfConfig) -> ModelSpec:
    return _model(config, [_attention(config)] * llama.num_layers(config), llama.mlp(config))


def read_moe(config: HfConfig) -> ModelSpec:
    return _model(config, [_attention(config)] * llama.num_layers(config), _experts(config))


def read_4(config: HfConfig) -> ModelSpec:
    config.require(hidden_act="silu")
    attention = _attention(config)
    if config.get("position_embedding_type") != "rope":
        attention = replace(attention, rope=None)
    count = llama.num_layers(config)
    kinds = config.kinds("layer_types", count, _KINDS) or ["mamba"] * count
    scan = _mamba(config)
    shared = MlpSpec(intermediate_size=config.size("shared_intermediate_size", 1024))
    has_experts = config.size("num_local_experts", 8, least=0) > 0
    feed_forward = replace(_experts(config), shared=shared) if has_experts else shared
    model = _model(config, [attention if _KINDS[kind] else scan for kind in kinds], feed_forward)
    shared_name = (r"\.shared_mlp\.", ".mlp.shared_experts." if has_experts else ".mlp.")
    spellings = tuple((*each, *_SPELLING_IN_4) for each in _EXPERTS_SPELLINGS)
    return replace(model, names=CheckpointNames(renames=(*_RENAMES, shared_name), spellings=spellings))


def _attention(config: HfConfig) -> AttentionSpec:
    return replace(llama.attention(config), scale=config.number("attention_multiplier", 1))


def _mamba(config: HfConfig) -> Mamba2Spec:
    heads = config.size("mamba_n_heads", 128)
    channels = config.size("mamba_expand", 2) * llama.hidden_size(config)
    if channels % heads:
        config.refuse(f"{heads} Mamba heads cannot share {channels} channels")
    scan = ScanShape(
        heads=heads,
        head_size=channels // heads,
        groups=config.size("mamba_n_groups", 1),
        key_size=config.size("mamba_d_state", 256),
    )
    return Mamba2Spec(
        scan=scan,
        taps=config.size("mamba_d_conv", 4),
        norm=llama.norm(config),
        step_limits=mamba.step_limits(config),
        bias=config.flag("mamba_proj_bias"),
        convolution_bias=config.flag("mamba_conv_bias", True),
    )


def _experts(config: HfConfig) -> MoeSpec:
    router = RouterSpec(experts_per_token=config.size("num_experts_per_tok", 2), normalises=True)
    return MoeSpec(experts=config.size("num_local_experts", 8), expert=llama.mlp(config), router=router)


def _model(config: HfConfig, mixers: Iterable[MixerSpec], feed_forward: FeedForwardSpec) -> ModelSpec:
    scale = config.number("residual_multiplier", 1)
    norm = llama.norm(config)
    layers = (LayerSpec(mixer=mixer, feed_forward=feed_forward, norm=norm, output_scale=scale) for mixer in mixers)
    return replace(
        llama.model(config, layers),
        embedding=EmbeddingSpec(scale=config.number("embedding_multiplier", 1)),
        logits_scale=1 / config.number("logits_scaling", 1),
        names=CheckpointNames(renames=_RENAMES, spellings=_EXPERTS_SPELLINGS),
    )
