"""The config of the one layer that EAGLE heads have. That is a Llama's, whatever the model's family."""

from collections.abc import Mapping
from typing import Any

from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.model import ModelSpec

# For a model that has no ordinary attention, or no dense MLP, to take the sizes from:
_HEAD_SIZE = 64
_MLP_WIDENING = 3
_ROPE_THETA = 1e6  # as is usual for long contexts


def layer_config(model_config: Mapping[str, Any], model: ModelSpec) -> dict[str, Any]:
    """Returns the contents of the heads' config.json. A Llama's own settings carry over, its rope among them."""
    fixed = {"num_hidden_layers": 1, "tie_word_embeddings": False, "attention_bias": False, "mlp_bias": False}
    if model_config["model_type"] == "llama":  # heads are not stored quantized
        return {key: value for key, value in model_config.items() if "quant" not in key} | fixed
    attention = next((layer.attention for layer in model.layers if layer.attention), None)
    mlp = next((layer.feed_forward for layer in model.layers if isinstance(layer.feed_forward, MlpSpec)), None)
    heads = attention.heads if attention else max(model.hidden_size // _HEAD_SIZE, 1)
    return fixed | {
        "model_type": "llama",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": mlp.intermediate_size if mlp else _MLP_WIDENING * model.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": attention.kv_heads if attention else 1,
        "head_dim": attention.head_size if attention else _HEAD_SIZE,
        "max_position_embeddings": model.context_len,
        "rms_norm_eps": model.final_norm.eps,
        "rope_theta": _ROPE_THETA,
    }
