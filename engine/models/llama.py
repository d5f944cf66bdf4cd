"""The Llama family, which includes SmolLM2."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from transformers import LlamaConfig

from tune.engine.errors import ConfigError
from tune.engine.models.dimensions import Dimensions
from tune.engine.models.layers import Embedding, GatedMlp, Linear, RmsNorm, SelfAttention
from tune.engine.models.rope import Rope
from tune.engine.models.weights import Weights
from tune.kernels.interface import Ops, TokenBatch


@dataclass(frozen=True)
class LlamaShape(Dimensions):
    eps: float
    attention_bias: bool
    mlp_bias: bool
    rope: Rope

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Self:
        """transformers fills in the defaults and reads the older spellings."""
        try:
            config: Any = LlamaConfig.from_dict(dict(values))
        except Exception as error:  # its validators raise types of their own
            raise ConfigError(f"the model's config is not valid: {error}") from error
        if config.hidden_act != "silu":
            raise ConfigError(f"the activation {config.hidden_act!r} is not supported; supported: silu")
        return cls(
            **vars(Dimensions.read(values)),
            eps=config.rms_norm_eps,
            attention_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
            rope=Rope.from_parameters(config.rope_parameters, config.head_dim),
        )


class LlamaLayer:
    def __init__(self, s: LlamaShape, ops: Ops, weights: Weights, name: str) -> None:
        self.attention_norm = RmsNorm(ops, weights, f"{name}.input_layernorm", s.width, s.eps)
        self.attention = SelfAttention(
            ops, weights, f"{name}.self_attn", s.width, s.heads, s.kv_heads, s.head_size, s.attention_bias
        )
        self.mlp_norm = RmsNorm(ops, weights, f"{name}.post_attention_layernorm", s.width, s.eps)
        self.mlp = GatedMlp(ops, weights, f"{name}.mlp", s.width, s.mlp_width, s.mlp_bias)


class Llama:
    def __init__(self, shape: LlamaShape, ops: Ops, weights: Weights) -> None:
        self.shape, self._ops = shape, ops
        # The largest tensors come first, while there is most room for a copy in passing.
        self.embedding = Embedding(ops, weights, shape.width, {"model.embed_tokens": shape.vocab_size})
        self.head = self.embedding if shape.tied else Linear(ops, weights, shape.width, {"lm_head": shape.vocab_size})
        self.layers = [LlamaLayer(shape, ops, weights, f"model.layers.{i}") for i in range(shape.layers)]
        self.norm = RmsNorm(ops, weights, "model.norm", shape.width, shape.eps)
        # Some checkpoints also store what follows from the config: rope's frequencies, or a tied head.
        weights.finish(spare=("rotary_emb.inv_freq", "lm_head.weight"))

    def forward(
        self, token_ids: Tensor, batch: TokenBatch, caches: Sequence[Any], rope: Tensor, taps: Sequence[int] = ()
    ) -> list[Tensor]:
        """Returns the final hidden states, and then the states that enter the layers in `taps`.

        Each norm first adds the block before it to the residual.
        """
        tapped = {}
        residual = x = self.embedding.lookup(token_ids)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            x = layer.attention_norm(x, residual if index else None)
            if index in taps:
                tapped[index] = self._ops.copy(residual)
            x = layer.mlp(layer.mlp_norm(layer.attention(x, batch, cache, rope), residual))
        return [self.norm(x, residual), *(tapped[index] for index in taps)]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)
