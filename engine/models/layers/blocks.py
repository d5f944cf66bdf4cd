"""What a layer adds to the residual: attention, and an MLP or a mixture of experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tune.engine.models.layers.basic import Linear, SummedLinear, cut, gains_of
from tune.engine.models.loading.weights import Weights
from tune.engine.models.spec.architecture import Architecture, MoeConfig
from tune.kernels.interface import AttentionParams, HeadNorm, Ops, TokenBatch


class Context(NamedTuple):
    """What one layer needs of a step."""

    batch: TokenBatch  # with the block tables of the layer's group
    cache: Any
    rope: Tensor | None


def _slopes(heads: int) -> Tensor:
    """ALiBi's. Heads beyond a power of two lie between the others."""
    even = 1 << heads.bit_length() - 1
    steps = torch.cat([torch.arange(1, even + 1), torch.arange(heads - even) + 0.5])
    return 2 ** (-8 * steps / even)


class SelfAttention:
    def __init__(
        self, m: Architecture, ops: Ops, weights: Weights, name: str, window: int = 0, inputs: int | None = None
    ) -> None:
        own_heads, own_kv_heads = weights.shard.heads(m.heads, m.kv_heads)
        queries, keys = cut(own_heads, m.head_size), cut(own_kv_heads, m.head_size)
        names = [f"{name}.{part}_proj" for part in "qkv"]
        sizes = dict(zip(names, (count * m.head_size for count in (m.heads, m.kv_heads, m.kv_heads)), strict=True))
        own = dict(zip(names, (queries, keys, keys), strict=True))
        self._qkv = Linear(ops, weights, inputs or m.width, sizes, m.qkv_bias, own=own)
        self._output = SummedLinear(ops, weights, f"{name}.o_proj", sizes[names[0]], m.width, m.output_bias, queries)
        gains = [gains_of(m, weights, f"{name}.{part}_norm", m.head_size) for part in "qk" * m.head_norms]
        self._norm = HeadNorm(ops.vector(torch.stack(gains)), m.eps) if gains else None
        slopes = ops.vector(_slopes(m.heads)[cut(own_heads)]) if m.alibi else None
        self._sight = AttentionParams(window, m.attention_cap, slopes, m.is_causal)
        self._ops, self._scale = ops, m.attention_scale or m.head_size**-0.5

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        mixed = self._ops.attention(self.store(x, context), context.cache, context.batch, self._scale, self._sight)
        return self._output(mixed, context.batch)

    def store(self, x: Tensor, context: Context) -> Tensor:
        """Caches the keys and values, and returns the queries."""
        batch, cache, rope = context
        return self._ops.rope_and_cache(self._qkv(x, batch), rope, cache, batch, self._norm)


class Mlp:
    """A gated SiLU is part of its matmul, unless adapters have to come in between."""

    def __init__(self, m: Architecture, ops: Ops, weights: Weights, name: str) -> None:
        self._ops, self._model, own = ops, m, cut(weights.shard.columns(m.mlp_width))
        self._is_fused = m.gated and m.activation == "silu" and not weights.adapters
        sizes = {f"{name}.{part}_proj": m.mlp_width for part in ("gate", "up")[not m.gated :]}
        self._up = Linear(ops, weights, m.width, sizes, m.mlp_bias, self._is_fused, dict.fromkeys(sizes, own))
        self._down = SummedLinear(ops, weights, f"{name}.down_proj", m.mlp_width, m.width, m.mlp_bias, own)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        x = self._up(x, context.batch)
        if not self._is_fused:
            x = self._ops.activate(x, self._model.activation, self._model.gated)
        return self._down(x, context.batch)


class Experts:
    """Ranks split each expert as they do an MLP. Replicas may have some experts each, and run them on all tokens."""

    def __init__(self, mixture: MoeConfig, width: int, ops: Ops, weights: Weights, name: str) -> None:
        self._ops, self._mixture, self._shard = ops, mixture, weights.shard
        self._ranks, self._replicas = weights.group, weights.replicas
        own, columns = weights.shard.experts(mixture.experts), cut(weights.shard.columns(mixture.width))

        def gate_and_up(index: int) -> Sequence[Tensor]:
            names = (f"{name}.experts.{own[index]}.{part}_proj.weight" for part in ("gate", "up"))
            return [weights.take(each, mixture.width, width)[columns] for each in names]

        def down(index: int) -> Sequence[Tensor]:
            return [weights.take(f"{name}.experts.{own[index]}.down_proj.weight", width, mixture.width)[:, columns]]

        self._router = ops.matrix([weights.take(f"{name}.gate.weight", mixture.experts, width)], precise=True)
        self._experts = (ops.stack(len(own), gate_and_up, gated=True), ops.stack(len(own), down), own.start)
        weights.skip(tuple(f"{name}.experts.{index}." for index in range(mixture.experts) if index not in own))

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        ops, mixture = self._ops, self._mixture
        chosen, shares = ops.route(ops.logits(x, self._router), mixture.choices, mixture.normalises, context.batch)
        answers = ops.experts(self._of_all(x), self._of_all(chosen), *self._experts)
        # Only one replica has each answer, so summing those is exact. Summing blends moves fewer bytes.
        if ops.is_invariant:
            return self._ranks.all_reduce(ops.blend(self._own_sum(answers), shares))
        shares = self._of_all(shares).view(-1, mixture.choices)
        blends = ops.blend(answers.view(len(shares), -1), shares).view(len(x), -1)
        return self._ranks.all_reduce(self._own_sum(blends).contiguous())

    def _of_all(self, x: Tensor) -> Tensor:
        """Puts the replicas' tokens side by side."""
        return self._replicas.all_gather(x, [x.shape[1]] * self._shard.replicas)

    def _own_sum(self, x: Tensor) -> Tensor:
        return self._replicas.all_reduce(x).chunk(self._shard.replicas, 1)[self._shard.replica]
