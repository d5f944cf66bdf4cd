"""The sizes of a model. Imports neither torch nor transformers, so that a plan is made in a moment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tune.engine.errors import ConfigError


@dataclass(frozen=True)
class Dimensions:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context_len: int
    tied: bool
    dtype: str  # of the checkpoint

    @staticmethod
    def read(config: Mapping[str, Any]) -> "Dimensions":
        """Reads a Llama's config.json. The defaults are those of transformers."""

        def size(name: str, default: int) -> int:
            value = default if config.get(name) is None else config[name]
            if type(value) is not int or value < 1:
                raise ConfigError(f"the model's config is not valid: its {name} must be a positive whole number")
            return value

        width, heads = size("hidden_size", 4096), size("num_attention_heads", 32)
        dtype = config.get("dtype") or config.get("torch_dtype")
        return Dimensions(
            vocab_size=size("vocab_size", 32000),
            width=width,
            mlp_width=size("intermediate_size", 11008),
            layers=size("num_hidden_layers", 32),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_size=size("head_dim", width // heads),
            context_len=size("max_position_embeddings", 2048),
            tied=bool(config.get("tie_word_embeddings")),
            dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
        )

    @property
    def layer_parameters(self) -> int:
        """Of all layers. Leaves out norms and biases."""
        return self.width * self.layers * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.mlp_width)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.width * self.vocab_size * (1 if self.tied else 2)
