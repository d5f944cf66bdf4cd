"""GPT-2: learned positions, LayerNorm, and a plain MLP."""

from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig

_RENAMES = (
    (r"^transformer\.", ""),
    (r".*\.attn\.(masked_)?bias$", ""),  # stored masks
    (r"^wte", "embed_tokens"),
    (r"^wpe", "embed_positions"),
    (r"^ln_f", "norm"),
    (r"^h\.", "layers."),
    (r"ln_1", "input_layernorm"),
    (r"ln_2", "post_attention_layernorm"),
    (r"attn\.c_attn", "self_attn.qkv_proj"),
    (r"attn\.c_proj", "self_attn.o_proj"),
    (r"c_fc", "up_proj"),
    (r"c_proj", "down_proj"),
)


def read(config: HfConfig) -> Architecture:
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    width, heads, positions = config.size("n_embd", 768), config.size("n_head", 12), config.size("n_positions", 1024)
    return Architecture(
        vocab_size=config.size("vocab_size", 50257),
        width=width,
        mlp_width=config.size("n_inner", 4 * width),
        layers=config.layers("n_layer", 12),
        heads=heads,
        kv_heads=heads,
        head_size=config.size("head_dim", width // heads),
        context_len=positions,
        tied=config.flag("tie_word_embeddings", True),
        dtype=config.dtype,
        eps=config.number("layer_norm_epsilon", 1e-5),
        learned_positions=positions,
        norm="layer",
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        activation=config.activation("activation_function", "gelu_new"),
        gated=False,
        renames=_RENAMES,
        transposed=r"\.c_\w+\.weight$",
    )
