"""BERT encoders, which only embed.

Their norms follow the blocks. So each counts as the norm before the next block, whose result replaces the residual.
"""

from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig

_RENAMES = (
    (r"^(cls|pooler)\..*|.*position_ids$", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^embeddings\.word_embeddings", "embed_tokens"),
    (r"^embeddings\.position_embeddings", "embed_positions"),
    (r"^embeddings\.token_type_embeddings", "embed_types"),
    (r"^embeddings\.LayerNorm", "layers.0.input_layernorm"),
    (r"^encoder\.layer\.", "layers."),
    (r"attention\.self\.([qkv])\w+", r"self_attn.\1_proj"),
    (r"attention\.output\.dense", "self_attn.o_proj"),
    (r"attention\.output\.LayerNorm", "post_attention_layernorm"),
    (r"intermediate\.dense", "mlp.up_proj"),
    (r"output\.dense", "mlp.down_proj"),
)


def read(config: HfConfig) -> Architecture:
    config.require(position_embedding_type="absolute", is_decoder=False)
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    layers, positions = config.layers("num_hidden_layers", 12), config.size("max_position_embeddings", 512)
    following = [*(f"layers.{layer}.input_layernorm" for layer in range(1, layers)), "norm"]
    last_norms = ((rf"^layers\.{layer}\.output\.LayerNorm", name) for layer, name in enumerate(following))
    return Architecture(
        vocab_size=config.size("vocab_size", 30522),
        width=width,
        mlp_width=config.size("intermediate_size", 3072),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_size=config.size("head_dim", width // heads),
        context_len=positions,
        tied=True,
        dtype=config.dtype,
        eps=config.number("layer_norm_eps", 1e-12),
        learned_positions=positions,
        token_types=config.size("type_vocab_size", 2),
        norm="layer",
        norms_residual=True,
        is_causal=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        activation=config.activation("hidden_act", "gelu"),
        gated=False,
        renames=((r"^bert\.", ""), *_RENAMES, *last_norms),
    )
