"""BERT encoders, which embed or classify.

Their norms follow the sublayers. So each counts as the norm before the next one, whose result replaces the residual.
"""

from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import CheckpointNames, ClassifierLayout, EmbeddingSpec, ModelSpec, Renames
from tune.engine.models.spec.sublayer import NormSpec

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
_SPELLING = (
    (r"^model\.embed_tokens", "embeddings.word_embeddings"),
    (r"^model\.layers", "encoder.layer"),
    (r"self_attn\.q_proj", "attention.self.query"),
    (r"self_attn\.k_proj", "attention.self.key"),
    (r"self_attn\.v_proj", "attention.self.value"),
    (r"self_attn\.o_proj", "attention.output.dense"),
    (r"mlp\.up_proj", "intermediate.dense"),
    (r"mlp\.down_proj", "output.dense"),
)
_CLASSIFIER = ClassifierLayout(modules=(r"(bert\.)?pooler\.dense", "classifier"), bias=True, pooling="cls")


def read(config: HfConfig) -> ModelSpec:
    config.require(position_embedding_type="absolute", is_decoder=False)
    hidden_size = config.size("hidden_size", 768)
    heads = config.size("num_attention_heads", 12)
    num_layers = config.layers("num_hidden_layers", 12)
    positions = config.size("max_position_embeddings", 512)
    norm = NormSpec(kind="layer", eps=config.number("layer_norm_eps", 1e-12), replaces_residual=True)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_size=config.size("head_dim", hidden_size // heads),
        is_causal=False,
        qkv_bias=True,
        output_bias=True,
    )
    mlp = MlpSpec(
        intermediate_size=config.size("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu"),
        gated=False,
        bias=True,
    )
    return ModelSpec(
        vocab_size=config.size("vocab_size", 30522),
        hidden_size=hidden_size,
        context_len=positions,
        dtype=config.dtype,
        layers=(LayerSpec(mixer=attention, feed_forward=mlp, norm=norm),) * num_layers,
        final_norm=norm,
        tied=True,
        embedding=EmbeddingSpec(learned_positions=positions, token_types=config.size("type_vocab_size", 2)),
        names=CheckpointNames(
            renames=((r"^bert\.", ""), *_RENAMES, *_closing_norms(num_layers)), spellings=spellings("bert")
        ),
        classifier_layout=_CLASSIFIER,
    )


def spellings(base_model: str) -> tuple[Renames, ...]:
    """Returns the modules' spellings. They have the base model's name in front only if it was saved with a head."""
    return _SPELLING, (*_SPELLING, ("^(?=embeddings|encoder)", f"{base_model}."))


def _closing_norms(num_layers: int) -> list[tuple[str, str]]:
    """Returns the renames by which the norm that ends a layer becomes the next one's first, or the final norm."""
    following = [*(f"layers.{layer}.input_layernorm" for layer in range(1, num_layers)), "norm"]
    return [(rf"^layers\.{layer}\.output\.LayerNorm", name) for layer, name in enumerate(following)]
