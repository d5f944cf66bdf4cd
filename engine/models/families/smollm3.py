"""SmolLM3: a Llama in which some layers have no rope."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


def read(config: HfConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    count = llama.num_layers(config)
    interval = config.size("no_rope_layer_interval", 4)
    # In spite of its name, the list has a 1 for each layer that does have rope.
    has_rope = config.items("no_rope_layers") or [(layer + 1) % interval != 0 for layer in range(count)]
    if len(has_rope) < count:
        config.refuse("its no_rope_layers must have an entry for each layer")
    has_window = config.flag("use_sliding_window") and llama.window(config)
    is_sliding = llama.is_sliding(config, [layer for layer in range(count) if has_window and not has_rope[layer]])
    attention = llama.attention(config, theta=2_000_000.0)
    mixers = (
        replace(attention, rope=attention.rope if rotates else None, window=llama.window(config) if slides else 0)
        for rotates, slides in zip(has_rope, is_sliding, strict=False)
    )
    layers = (LayerSpec(mixer=mixer, feed_forward=llama.mlp(config), norm=llama.norm(config)) for mixer in mixers)
    return llama.model(config, layers)
