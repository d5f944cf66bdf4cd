"""The layers that model families share. Each loads its rank's part of its weights, and calls the op interface."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tune.engine.models.shard import split
from tune.engine.models.weights import Weights
from tune.kernels.interface import Ops, TokenBatch


def _cut(own: range, each: int = 1) -> slice:
    return slice(own.start * each, own.stop * each)


class Linear:
    """One or more projections of the same input, run as one. `outputs` maps their names to their sizes.

    A rank computes the outputs that `own` has for a name, or else all.
    """

    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        gated: bool = False,
        own: Mapping[str, slice] | None = None,
    ) -> None:
        own = own or dict.fromkeys(outputs, slice(None))
        parts = [weights.take(f"{name}.weight", size, inputs)[own[name]] for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size)[own[name]] for name, size in outputs.items() if bias]
        self._ops, self._matrix = ops, ops.matrix(parts, biases, gated=gated)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._matrix)


class SummedLinear:
    """A projection of which each rank has some inputs."""

    def __init__(self, ops: Ops, weights: Weights, name: str, inputs: int, outputs: int, bias: bool, own: slice):
        weight = weights.take(f"{name}.weight", outputs, inputs)[:, own]
        biases = [weights.take(f"{name}.bias", outputs)] if bias else []
        self._ops, self._group = ops, weights.group
        self._matrix = ops.matrix([weight], [] if weights.shard.rank else biases)

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self._ops.linear(x, self._matrix))


class Vocabulary(Linear):
    """An embedding, a head, or both. Each rank has a part of the tokens, and all get the whole result."""

    def __init__(self, ops: Ops, weights: Weights, name: str, size: int, width: int, bias: bool = False) -> None:
        parts, self._group = split(size, weights.shard.ranks), weights.group
        self._first, self._sizes = parts[weights.shard.rank].start, list(map(len, parts))
        super().__init__(ops, weights, width, {name: size}, bias, own={name: _cut(parts[weights.shard.rank])})

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self._group.all_reduce(self._ops.embed(token_ids, self._matrix, self._first))

    def logits(self, x: Tensor) -> Tensor:
        return self._group.all_gather(self._ops.logits(x, self._matrix), self._sizes)


class RmsNorm:
    def __init__(self, ops: Ops, weights: Weights, name: str, width: int, eps: float) -> None:
        self._ops, self._weight, self._eps = ops, ops.vector(weights.take(f"{name}.weight", width)), eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Given a residual, first adds x to it in place."""
        return self._ops.rms_norm(x, self._weight, self._eps, residual)


class SelfAttention:
    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        name: str,
        width: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        bias: bool,
        inputs: int | None = None,
    ) -> None:
        queries, keys = (_cut(each, head_size) for each in weights.shard.heads(heads, kv_heads))
        names = [f"{name}.{part}_proj" for part in "qkv"]
        sizes = dict(zip(names, (count * head_size for count in (heads, kv_heads, kv_heads)), strict=True))
        own = dict(zip(names, (queries, keys, keys), strict=True))
        self._qkv = Linear(ops, weights, inputs or width, sizes, bias, own=own)
        self._output = SummedLinear(ops, weights, f"{name}.o_proj", heads * head_size, width, bias, queries)
        self._ops, self._scale = ops, head_size**-0.5

    def __call__(self, x: Tensor, batch: TokenBatch, cache: Any, rope: Tensor) -> Tensor:
        return self._output(self._ops.attention(self.store(x, batch, cache, rope), cache, batch, self._scale))

    def store(self, x: Tensor, batch: TokenBatch, cache: Any, rope: Tensor) -> Tensor:
        """Caches the keys and values, and returns the queries."""
        return self._ops.rope_and_cache(self._qkv(x), rope, cache, batch)


class GatedMlp:
    def __init__(self, ops: Ops, weights: Weights, name: str, width: int, inner: int, bias: bool) -> None:
        sizes, own = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, _cut(weights.shard.columns(inner))
        self._gate_up = Linear(ops, weights, width, sizes, bias, gated=True, own=dict.fromkeys(sizes, own))
        self._down = SummedLinear(ops, weights, f"{name}.down_proj", inner, width, bias, own)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(x))
