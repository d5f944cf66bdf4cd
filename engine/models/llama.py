"""The Llama family, which includes SmolLM2."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from transformers import LlamaConfig

from tune.engine.errors import ConfigError
from tune.engine.models.dimensions import Dimensions
from tune.engine.models.layers import GatedMlp, RmsNorm, SelfAttention, Vocabulary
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
    """One stage's layers. The first stage has the embedding, and the last the final norm and the head."""

    def __init__(self, shape: LlamaShape, ops: Ops, weights: Weights) -> None:
        self.shape, self.shard, self._ops = shape, weights.shard, ops
        shard, own, sizes = weights.shard, weights.shard.layers(shape.layers), (shape.vocab_size, shape.width)
        # The largest tensors come first, while there is most room for a copy in passing.
        if shard.has_embedding or (shard.is_last and shape.tied):
            self.embedding = Vocabulary(ops, weights, "model.embed_tokens", *sizes)
        if shard.is_last:
            self.head = self.embedding if shape.tied else Vocabulary(ops, weights, "lm_head", *sizes)
            self.norm = RmsNorm(ops, weights, "model.norm", shape.width, shape.eps)
        self.layers = {index: LlamaLayer(shape, ops, weights, f"model.layers.{index}") for index in own}
        weights.skip(tuple(f"model.layers.{index}." for index in range(shape.layers) if index not in own))
        # Some checkpoints also store rope's frequencies, or a tied head. The rest is for another stage.
        weights.finish(spare=("rotary_emb.inv_freq", "lm_head.weight", "embed_tokens.weight", "model.norm.weight"))

    def forward(
        self, residual: Tensor, batch: TokenBatch, caches: Sequence[Any], rope: Tensor, taps: Sequence[int] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns the last block's output, which is not yet in the residual, and what enters the layers in `taps`.

        Each norm first adds the block before it to the residual, in place.
        """
        x, tapped = residual, {}
        for (index, layer), cache in zip(self.layers.items(), caches, strict=True):
            x = layer.attention_norm(x, None if x is residual else residual)
            if index in taps:
                tapped[index] = self._ops.copy(residual)
            x = layer.mlp(layer.mlp_norm(layer.attention(x, batch, cache, rope), residual))
        return x, tapped

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)
