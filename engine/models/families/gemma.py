"""Gemma 2, and the text of Gemma 3. Sliding layers alternate with full ones, and each block has two norms."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.rope import Rope

_SIZES = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
_WITHOUT_VISION = (
    (r"^(model\.)?(vision_tower|multi_modal_projector)\..*", ""),
    (r"^(model\.)?language_model\.", ""),
)


def _read(config: HfConfig, period: int, theta: float) -> Architecture:
    config = config.over(**_SIZES, num_key_value_heads=4, head_dim=256, tie_word_embeddings=True, sliding_window=4096)
    config.require(use_bidirectional_attention=False)
    model = llama.read(config, theta)
    return replace(
        model,
        context_len=config.size("max_position_embeddings"),  # it includes the stretch of the rope
        embedding_scale=model.width**0.5,
        norm_offset=1.0,
        output_norms=True,
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        window=llama.window(config),
        sliding=llama.sliding_layers(config, model, (i for i in range(model.layers) if (i + 1) % period)),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        logits_cap=config.number("final_logit_softcapping", 0),
    )


def read_2(config: HfConfig) -> Architecture:
    config = config.over(
        vocab_size=256000, max_position_embeddings=8192, final_logit_softcapping=30, attn_logit_softcapping=50
    )
    return replace(_read(config, 2, 1e4), attention_cap=config.number("attn_logit_softcapping", 0))


def read_3(config: HfConfig) -> Architecture:
    config, ropes = config.over(vocab_size=262208, max_position_embeddings=131072), config.section("rope_parameters")
    full = config.of({**config.values, "rope_parameters": ropes.get("full_attention")})
    near = config.of(
        {"rope_theta": config.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
    )
    model = _read(full, config.size("sliding_window_pattern", 6), 1e6)
    return replace(model, head_norms=True, sliding_rope=Rope.read(near, model.head_size, model.context_len))


def read_3_without_vision(config: HfConfig) -> Architecture:
    return replace(read_3(config.section("text_config")), dtype=config.dtype, renames=_WITHOUT_VISION)
