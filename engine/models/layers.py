"""The layers that model families share. Each loads its own weights and calls the op interface."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tune.engine.models.weights import Weights
from tune.kernels.interface import Ops, TokenBatch


class Linear:
    """One or more projections of the same input, run as one. `outputs` maps their names to their sizes."""

    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        gated: bool = False,
    ) -> None:
        parts = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        self._ops, self._matrix = ops, ops.matrix(parts, biases, gated=gated)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._matrix)

    def logits(self, x: Tensor) -> Tensor:
        return self._ops.logits(x, self._matrix)


class Embedding(Linear):
    """As a Linear, it is the head that is tied to it."""

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(token_ids, self._matrix)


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
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        sizes = {f"{name}.{part}_proj": count * head_size for part, count in counts.items()}
        self._qkv = Linear(ops, weights, inputs or width, sizes, bias)
        self._output = Linear(ops, weights, heads * head_size, {f"{name}.o_proj": width}, bias)
        self._ops, self._scale = ops, head_size**-0.5

    def __call__(self, x: Tensor, batch: TokenBatch, cache: Any, rope: Tensor) -> Tensor:
        return self._output(self._ops.attention(self.store(x, batch, cache, rope), cache, batch, self._scale))

    def store(self, x: Tensor, batch: TokenBatch, cache: Any, rope: Tensor) -> Tensor:
        """Caches the keys and values, and returns the queries."""
        return self._ops.rope_and_cache(self._qkv(x), rope, cache, batch)


class GatedMlp:
    def __init__(self, ops: Ops, weights: Weights, name: str, width: int, inner: int, bias: bool) -> None:
        sizes = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = Linear(ops, weights, width, sizes, bias, gated=True)
        self._down = Linear(ops, weights, inner, {f"{name}.down_proj": width}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(x))
