"""DeepSeek V3 and R1, and Kimi K2: latent attention, and experts that a sigmoid router picks from the best groups.

Several other families have taken over that router.
"""

import math
from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.attention import LatentAttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec, MoeSpec, RouterSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec
from tune.engine.models.spec.rope import Rope, rope_settings
from tune.engine.models.spec.sublayer import MixerSpec, NormSpec

_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
_NAMES = CheckpointNames(
    renames=(("kv_a_proj_with_mqa", "kv_a_proj"),), spellings=((("kv_a_proj", "kv_a_proj_with_mqa"),),)
)
_LATENT_NORM = NormSpec(eps=1e-6)  # whatever the config says


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    return model(config, _attention(config), _NAMES)


def read_kimi_without_vision(config: HfConfig) -> ModelSpec:
    """Kimi K2.5 has a K2 for its text side."""
    if not config.get("text_config"):
        config.refuse("it has no text_config")
    return llama.without_other_modalities(read(config.text_side()), "vision_tower", "mm_projector")


def model(config: HfConfig, attention: MixerSpec, names: CheckpointNames) -> ModelSpec:
    """Returns a model whose first layers are dense, and the others have routed and shared experts."""
    config.require(hidden_act="silu", moe_layer_freq=1)
    size = config.size("moe_intermediate_size")
    shared = config.size("n_shared_experts", 1, least=0)
    experts = MoeSpec(
        experts=config.size("n_routed_experts"),
        expert=MlpSpec(intermediate_size=size),
        router=router(config),
        shared=MlpSpec(intermediate_size=shared * size) if shared else None,
    )
    dense = LayerSpec(mixer=attention, feed_forward=llama.mlp(config), norm=llama.norm(config))
    sparse = replace(dense, feed_forward=experts)
    count = llama.num_layers(config)
    first_sparse = config.size("first_k_dense_replace", least=0)
    layers = [dense if index < first_sparse else sparse for index in range(count)]
    # The layers for multi-token prediction are numbered on after the last.
    drafting = range(count, count + config.size("num_nextn_predict_layers", 1, least=0, most=count))
    unused = ((rf"^model\.layers\.{index}\..*", "") for index in drafting)
    return replace(llama.model(config, layers), names=replace(names, renames=(*unused, *names.renames)))


def router(config: HfConfig) -> RouterSpec:
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    return RouterSpec(
        experts_per_token=config.size("num_experts_per_tok", 8),
        normalises=config.flag("norm_topk_prob", True),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor", 1.0),
        has_choice_bias=True,
        groups=config.size("n_group", 1),
        chosen_groups=config.size("topk_group", 1),
    )


def _attention(config: HfConfig) -> LatentAttentionSpec:
    key_size = config.size("qk_nope_head_dim", 128)
    rotated_size = config.size("qk_rope_head_dim", 64)
    rope = Rope.read(config, rotated_size, llama.max_positions(config))
    if config.flag("rope_interleave", True):
        rope = replace(rope, pair_distance=1, pair_step=2)
    # YaRN's sharpening goes into the scale, so that it reaches the part of a head that is not rotated.
    stretch = rope_settings(config)
    sharpness = 1 + 0.1 * stretch.number("mscale_all_dim", 0) * math.log(max(stretch.number("factor", 1), 1))
    return LatentAttentionSpec(
        heads=config.size("num_attention_heads", 128),
        latent_size=config.size("kv_lora_rank", 512),
        query_rank=config.size("q_lora_rank", 0, least=0),
        key_size=key_size,
        rotated_size=rotated_size,
        value_size=config.size("v_head_dim", 128),
        rope=rope,
        scale=(key_size + rotated_size) ** -0.5 * sharpness**2,
        norm=_LATENT_NORM,
        bias=config.flag("attention_bias"),
    )
