"""Llama 2 to 3.3, and SmolLM2. Most other families are built from these parts, with a few changes."""

from collections.abc import Container, Iterable
from dataclasses import replace

from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec, Renames
from tune.engine.models.spec.rope import Rope
from tune.engine.models.spec.sublayer import NormSpec

# How the modules of a multimodal model's text side begin: as transformers 4 has them, as 5 has, and when saved alone.
_LANGUAGE_MODEL_PREFIXES: tuple[Renames, ...] = (
    (("^", "language_model."),),
    ((r"^model\.", "model.language_model."),),
    (),
)


def read(config: HfConfig) -> ModelSpec:
    layer = LayerSpec(mixer=attention(config), feed_forward=mlp(config), norm=norm(config))
    return model(config, [layer] * num_layers(config))


def num_layers(config: HfConfig) -> int:
    return config.layers("num_hidden_layers", 32)


def hidden_size(config: HfConfig) -> int:
    return config.size("hidden_size", 4096)


def norm(config: HfConfig) -> NormSpec:
    return NormSpec(eps=config.number("rms_norm_eps", 1e-6))


def attention(config: HfConfig, theta: float = 10_000.0, rotated_share: float | None = None) -> AttentionSpec:
    """`theta` is the rope's base in a config that names none. A family that may rotate only part of a head also gives
    that part's default.
    """
    heads = config.size("num_attention_heads", 32)
    head_size = config.size("head_dim", hidden_size(config) // heads)
    return AttentionSpec(
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        rope=Rope.read(config, head_size, max_positions(config), theta, rotated_share),
        is_causal=config.flag("is_causal", True),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
    )


def mlp(config: HfConfig) -> MlpSpec:
    return MlpSpec(
        intermediate_size=config.size("intermediate_size", 11008),
        activation=config.activation("hidden_act", "silu"),
        bias=config.flag("mlp_bias"),
    )


def model(config: HfConfig, layers: Iterable[LayerSpec]) -> ModelSpec:
    """Puts a Llama's embedding, final norm and head around some layers."""
    layers = tuple(layers)
    stretched_lens = (layer.rope.stretched_len for layer in layers if layer.rope)
    return ModelSpec(
        vocab_size=config.size("vocab_size", 32000),
        hidden_size=hidden_size(config),
        context_len=max(max_positions(config), max(stretched_lens, default=0)),
        dtype=config.dtype,
        layers=layers,
        final_norm=layers[-1].norm,
        tied=config.flag("tie_word_embeddings"),
    )


def without_other_modalities(model: ModelSpec, *modules: str) -> ModelSpec:
    """Returns the text side of a multimodal model, whose checkpoint also has these modules."""
    renames = ((rf"^(model\.)?({'|'.join(modules)})\..*", ""), (r"^(model\.)?language_model\.", ""))
    spellings = tuple((*own, *prefix) for own in model.names.spellings for prefix in _LANGUAGE_MODEL_PREFIXES)
    return replace(model, names=replace(model.names, renames=(*renames, *model.names.renames), spellings=spellings))


def window(config: HfConfig) -> int:
    """Returns the size of the sliding window, or 0."""
    return config.size("sliding_window", 0, least=0)


def is_sliding(config: HfConfig, by_default: Container[int]) -> list[bool]:
    """Says for each layer whether it has a sliding window: by `layer_types`, or else if it is in `by_default`."""
    count = num_layers(config)
    kinds = config.kinds("layer_types", count, ("full_attention", "sliding_attention"))
    if not kinds:
        return [layer in by_default for layer in range(count)]
    return [kind == "sliding_attention" for kind in kinds]


def max_positions(config: HfConfig) -> int:
    return config.size("max_position_embeddings", 2048)
