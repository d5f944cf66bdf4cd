"""gpt-oss: attention with sinks and short windows in every other layer, and experts with a clamped activation.

Everything has a bias. The experts are stored stacked and transposed, with the rows of gate and up alternating.
"""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.feed_forward import MlpSpec, MoeSpec, RouterSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ModelSpec

_DEFAULTS = {
    "torch_dtype": "bfloat16",  # the published configs name none
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_NAMES = CheckpointNames(
    renames=((r"\.mlp\.router\.", ".mlp.gate."),),
    transposed=r"\.experts\.(gate_up|down)_proj$",
    interleaves_experts=True,
)


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config = config.with_values(rope_parameters=config.get("rope_parameters", _ROPE))
    attention = replace(llama.attention(config, theta=150_000.0), has_sinks=True)
    experts = MoeSpec(
        experts=config.size("num_local_experts", config.size("num_experts", 128)),
        expert=MlpSpec(intermediate_size=config.size("intermediate_size"), bias=True),
        router=RouterSpec(experts_per_token=config.size("num_experts_per_tok", 4), normalises=True, has_bias=True),
        swiglu_limit=config.number("swiglu_limit", 7.0),
        swiglu_sharpness=config.number("swiglu_alpha", 1.702),
    )
    full = LayerSpec(mixer=attention, feed_forward=experts, norm=llama.norm(config))
    sliding = replace(full, mixer=replace(attention, window=llama.window(config)))
    is_sliding = llama.is_sliding(config, by_default=range(0, llama.num_layers(config), 2))
    return replace(llama.model(config, [sliding if slides else full for slides in is_sliding]), names=_NAMES)
