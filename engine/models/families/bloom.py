"""BLOOM: ALiBi in place of position embeddings, a norm after the embedding, LayerNorm, and a plain MLP."""

from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, EmbeddingSpec, ModelSpec
from tune.engine.models.spec.sublayer import NormSpec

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
_SPELLING = (
    (r"^model\.embed_tokens", "transformer.word_embeddings"),
    (r"^model\.layers", "transformer.h"),
    (r"self_attn\.[qkv]_proj", "self_attention.query_key_value"),
    (r"self_attn\.o_proj", "self_attention.dense"),
    ("up_proj", "dense_h_to_4h"),
    ("down_proj", "dense_4h_to_h"),
)


def read(config: HfConfig) -> ModelSpec:
    hidden_size = config.size("n_embed", config.size("hidden_size", 64))
    heads = config.size("num_attention_heads", config.size("n_head", 8))
    num_layers = config.layers("num_hidden_layers", config.layers("n_layer", 2))
    norm = NormSpec(
        kind="layer",
        eps=config.number("layer_norm_epsilon", 1e-5),
        replaces_residual=config.flag("apply_residual_connection_post_layernorm"),
    )
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_size=config.size("head_dim", hidden_size // heads),
        alibi=True,
        qkv_bias=True,
        output_bias=True,
    )
    mlp = MlpSpec(intermediate_size=4 * hidden_size, activation="gelu_tanh", gated=False, bias=True)
    return ModelSpec(
        vocab_size=config.size("vocab_size", 250880),
        hidden_size=hidden_size,
        context_len=max(config.size("seq_length", 2048), config.max_model_len or 0),  # ALiBi has no last position
        dtype=config.dtype,
        layers=(LayerSpec(mixer=attention, feed_forward=mlp, norm=norm),) * num_layers,
        final_norm=norm,
        tied=config.flag("tie_word_embeddings", True),
        embedding=EmbeddingSpec(norm=norm),
        names=CheckpointNames(renames=_RENAMES, spellings=(_SPELLING,)),
    )
