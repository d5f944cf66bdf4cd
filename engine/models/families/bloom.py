"""BLOOM, which knows positions only by ALiBi."""

from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig

_RENAMES = (
    (r"^transformer\.", ""),
    (r"^word_embeddings_layernorm", "embed_norm"),
    (r"^word_embeddings", "embed_tokens"),
    (r"^ln_f", "norm"),
    (r"^h\.", "layers."),
    (r"self_attention\.query_key_value", "self_attn.qkv_by_head"),
    (r"self_attention\.dense", "self_attn.o_proj"),
    (r"dense_h_to_4h", "up_proj"),
    (r"dense_4h_to_h", "down_proj"),
)


def read(config: HfConfig) -> Architecture:
    width = config.size("n_embed", config.size("hidden_size", 64))
    heads = config.size("num_attention_heads", config.size("n_head", 8))
    return Architecture(
        vocab_size=config.size("vocab_size", 250880),
        width=width,
        mlp_width=4 * width,
        layers=config.layers("num_hidden_layers", config.layers("n_layer", 2)),
        heads=heads,
        kv_heads=heads,
        head_size=config.size("head_dim", width // heads),
        context_len=max(config.size("seq_length", 2048), config.max_model_len or 0),  # nothing in it ends there
        tied=config.flag("tie_word_embeddings", True),
        dtype=config.dtype,
        eps=config.number("layer_norm_epsilon", 1e-5),
        embedding_norm=True,
        alibi=True,
        norm="layer",
        norms_residual=config.flag("apply_residual_connection_post_layernorm"),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        activation="gelu_tanh",
        gated=False,
        renames=_RENAMES,
    )
