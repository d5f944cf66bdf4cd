"""GPT-2: learned positions, LayerNorm, and a plain MLP."""

from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, EmbeddingSpec, ModelSpec
from tune.engine.models.spec.sublayer import NormSpec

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
_SPELLING = (
    (r"^model\.embed_tokens", "transformer.wte"),
    (r"^model\.layers", "transformer.h"),
    (r"self_attn\.[qkv]_proj", "attn.c_attn"),
    (r"self_attn\.o_proj", "attn.c_proj"),
    ("up_proj", "c_fc"),
    ("down_proj", "c_proj"),
)


def read(config: HfConfig) -> ModelSpec:
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    hidden_size = config.size("n_embd", 768)
    heads = config.size("n_head", 12)
    positions = config.size("n_positions", 1024)
    norm = NormSpec(kind="layer", eps=config.number("layer_norm_epsilon", 1e-5))
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_size=config.size("head_dim", hidden_size // heads),
        qkv_bias=True,
        output_bias=True,
    )
    mlp = MlpSpec(
        intermediate_size=config.size("n_inner", 4 * hidden_size),
        activation=config.activation("activation_function", "gelu_new"),
        gated=False,
        bias=True,
    )
    return ModelSpec(
        vocab_size=config.size("vocab_size", 50257),
        hidden_size=hidden_size,
        context_len=positions,
        dtype=config.dtype,
        layers=(LayerSpec(mixer=attention, feed_forward=mlp, norm=norm),) * config.layers("n_layer", 12),
        final_norm=norm,
        tied=config.flag("tie_word_embeddings", True),
        embedding=EmbeddingSpec(learned_positions=positions),
        names=CheckpointNames(renames=_RENAMES, spellings=(_SPELLING,), transposed=r"\.c_\w+\.weight$"),
    )
