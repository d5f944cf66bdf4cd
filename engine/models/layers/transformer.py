"""The model of every family, put together as its Architecture says."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tune.engine.models.layers.basic import InputEmbedding, Norm, Vocabulary
from tune.engine.models.layers.blocks import Context, Experts, Mlp, SelfAttention
from tune.engine.models.loading.weights import Weights
from tune.engine.models.spec.architecture import Architecture
from tune.kernels.interface import Ops, TokenBatch

Block = Callable[[Tensor, Context], Tensor]

_SPARE = ("rotary_emb.inv_freq", "lm_head.weight")  # some checkpoints store rope's frequencies, or a tied head


def _followed_by(block: Block, norm: Norm) -> Block:
    return lambda x, context: norm(block(x, context))


class Layer:
    def __init__(self, m: Architecture, ops: Ops, weights: Weights, name: str, index: int) -> None:
        def norm(own: str) -> Norm:
            return Norm(m, ops, weights, f"{name}.{own}_layernorm")

        self.attention_norm = norm("input")
        self.attention: Block = SelfAttention(m, ops, weights, f"{name}.self_attn", m.window_of(index))
        self.mlp_norm, mixture = norm("pre_feedforward" if m.output_norms else "post_attention"), m.mixture_of(index)
        self.mlp: Block = (
            Experts(mixture, m.width, ops, weights, f"{name}.mlp") if mixture else Mlp(m, ops, weights, f"{name}.mlp")
        )
        if m.output_norms:
            self.attention = _followed_by(self.attention, norm("post_attention"))
            self.mlp = _followed_by(self.mlp, norm("post_feedforward"))


class Transformer:
    """One stage's layers. The first stage has the embedding, and the last the final norm and the head."""

    def __init__(self, shape: Architecture, ops: Ops, weights: Weights) -> None:
        self.shape, self.shard, self.adapters, self._ops = shape, weights.shard, weights.adapters, ops
        shard, own, sizes = weights.shard, weights.shard.layers(shape.layers), (shape.vocab_size, shape.width)
        self.has_head = shard.is_last and shape.has_head
        # The largest tensors come first, while there is most room for a copy in passing.
        if shard.has_embedding or (self.has_head and shape.tied):
            self.embedding = Vocabulary(ops, weights, "model.embed_tokens", *sizes)
        if self.has_head:
            self._head = self.embedding if shape.tied else Vocabulary(ops, weights, "lm_head", *sizes)
        if shard.stage:
            weights.skip(("model.embed_",))
        else:
            self._entrance = InputEmbedding(shape, ops, weights)
        if shard.is_last:
            self.norm = Norm(shape, ops, weights, "model.norm")
        else:
            weights.skip(("model.norm.",))
        self.layers = {index: Layer(shape, ops, weights, f"model.layers.{index}", index) for index in own}
        weights.skip(tuple(f"model.layers.{index}." for index in range(shape.layers) if index not in own))
        weights.finish(_SPARE)

    def embed(self, token_ids: Tensor, batch: TokenBatch) -> Tensor:
        return self._entrance(self.embedding.lookup(token_ids), batch)

    def forward(
        self, residual: Tensor, contexts: Sequence[Context], taps: Sequence[int] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns the last block's output, which is not yet in the residual, and what enters the layers in `taps`.

        Each norm first adds the block before it to the residual, in place.
        """
        x, tapped = residual, {}
        for (index, layer), context in zip(self.layers.items(), contexts, strict=True):
            x = layer.attention_norm(x, None if x is residual else residual)
            if index in taps:
                tapped[index] = self._ops.copy(residual)
            x = layer.mlp(layer.mlp_norm(layer.attention(x, context), residual), context)
        return x, tapped

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head.logits(hidden)
        return self._ops.soft_cap(logits, self.shape.logits_cap) if self.shape.logits_cap else logits
