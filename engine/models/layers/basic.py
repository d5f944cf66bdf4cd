"""The layers that model families share. Each loads its rank's part of its weights, and calls the op interface."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tune.engine.models.loading.weights import Weights
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.shard import split
from tune.kernels.interface import MAX_PADDING, Ops, TokenBatch

_ALL = slice(None)


def cut(own: range, each: int = 1) -> slice:
    return slice(own.start * each, own.stop * each)


class Linear:
    """One or more projections of the same input, run as one. `outputs` maps their names to their sizes.

    A rank computes the outputs that `own` has for a name, from `own_inputs`. By default it has them all.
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
        own_inputs: slice = _ALL,
    ) -> None:
        own = own or dict.fromkeys(outputs, _ALL)
        parts = [weights.take(f"{name}.weight", size, inputs)[own[name], own_inputs] for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size)[own[name]] for name, size in outputs.items() if bias]
        adds_bias = own_inputs == _ALL or not weights.shard.rank
        self._ops, self._matrix = ops, ops.matrix(parts, biases * adds_bias, gated=gated)
        self._adapters = weights.adapters and weights.adapters.attach(own, own_inputs, [part.shape for part in parts])

    def __call__(self, x: Tensor, batch: TokenBatch | None = None) -> Tensor:
        out = self._ops.linear(x, self._matrix)
        if self._adapters and batch:
            self._ops.adapt(x, out, self._adapters, batch)
        return out


class SummedLinear(Linear):
    """A projection of which each rank has some inputs."""

    def __init__(self, ops: Ops, weights: Weights, name: str, inputs: int, outputs: int, bias: bool, own: slice):
        super().__init__(ops, weights, inputs, {name: outputs}, bias, own_inputs=own)
        self._group = weights.group

    def __call__(self, x: Tensor, batch: TokenBatch | None = None) -> Tensor:
        return self._group.all_reduce(super().__call__(x, batch))


class Vocabulary(Linear):
    """An embedding, a head, or both. Each rank has a part of the tokens, and all get the whole result."""

    def __init__(self, ops: Ops, weights: Weights, name: str, size: int, width: int, bias: bool = False) -> None:
        parts, self._group = split(size, weights.shard.ranks), weights.group
        self._first, self._sizes = parts[weights.shard.rank].start, list(map(len, parts))
        super().__init__(ops, weights, width, {name: size}, bias, own={name: cut(parts[weights.shard.rank])})

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self._group.all_reduce(self._ops.embed(token_ids, self._matrix, self._first))

    def logits(self, x: Tensor) -> Tensor:
        return self._group.all_gather(self._ops.logits(x, self._matrix), self._sizes)


def gains_of(model: Architecture, weights: Weights, name: str, width: int) -> Tensor:
    return weights.take(f"{name}.weight", width).float() + model.norm_offset


class Norm:
    def __init__(self, model: Architecture, ops: Ops, weights: Weights, name: str, renews: bool = False) -> None:
        self._ops, self._eps, self._renews = ops, model.eps, renews or model.norms_residual
        self._gains = ops.vector(gains_of(model, weights, name, model.width))
        self._bias = ops.vector(weights.take(f"{name}.bias", model.width)) if model.norm == "layer" else None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Given a residual, first adds x to it in place."""
        if self._bias is None:
            return self._ops.rms_norm(x, self._gains, self._eps, residual)
        return self._ops.layer_norm(x, self._gains, self._bias, self._eps, residual, self._renews)


class InputEmbedding:
    """What lies between the tokens' embeddings and the first layer. It works in place."""

    def __init__(self, model: Architecture, ops: Ops, weights: Weights) -> None:
        self._ops, self._scale, self._positions = ops, model.embedding_scale, None
        if model.learned_positions:
            table = weights.take("model.embed_positions.weight", model.learned_positions, model.width).float()
            if model.token_types:
                table = table + weights.take("model.embed_types.weight", model.token_types, model.width)[0]
            self._positions = ops.vector(torch.cat([table, table.new_zeros(MAX_PADDING, model.width)]))
        self._norm = Norm(model, ops, weights, "model.embed_norm", renews=True) if model.embedding_norm else None

    def __call__(self, x: Tensor, batch: TokenBatch) -> Tensor:
        positions = None if self._positions is None else self._ops.take_rows(self._positions, batch.positions)
        if positions is not None or self._scale != 1:
            self._ops.scale_and_add(x, self._scale, positions)
        if self._norm:
            self._norm(x)
        return x
