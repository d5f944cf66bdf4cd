"""RMSNorm and LayerNorm: of the hidden states, and of parts of a projection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.linear import sizes_of
from tune.engine.models.spec.sublayer import NormSpec


def load_gains(build: BuildContext, spec: NormSpec, name: str, size: int) -> Tensor:
    if not spec.is_learned:
        return torch.ones(size)
    return build.weights.take(f"{name}.weight", size).float() + spec.gain_offset


class Norm:
    """A norm over the hidden size, fused with the addition to the residual that comes before it."""

    def __init__(self, build: BuildContext, spec: NormSpec, name: str) -> None:
        self._ops = build.ops
        self._spec = spec
        self._gains = build.ops.vector(load_gains(build, spec, name, build.hidden_size))
        self._bias = None
        if spec.kind == "layer":
            size = build.hidden_size
            self._bias = build.ops.vector(
                build.weights.take(f"{name}.bias", size) if spec.is_learned else torch.zeros(size)
            )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Normalises x. Given a residual, it adds x to that in place, and normalises the sum."""
        if self._bias is None:
            return self._ops.rms_norm(x, self._gains, self._spec.eps, residual)
        return self._ops.layer_norm(x, self._gains, self._bias, self._spec.eps, residual, self._spec.replaces_residual)


class HeadsNorm:
    """An RMSNorm of each head of a view, in place. `gains` is [heads, head size]."""

    def __init__(self, build: BuildContext, gains: Tensor, eps: float) -> None:
        self._ops = build.ops
        self._gains = build.ops.vector(gains)
        self._eps = eps

    def __call__(self, x: Tensor) -> None:
        """Takes [tokens, columns], of which the heads are the first."""
        heads = x[:, : self._gains.numel()].unflatten(1, self._gains.shape)
        self._ops.normalise(heads, self._gains, self._eps)


class ShardedNorm:
    """An RMSNorm of each group of columns, where each rank has only its `columns_by_rank`.

    `gains` is [groups, group size]. If a group is spread over several ranks, they all gather all columns.
    """

    def __init__(self, build: BuildContext, gains: Tensor, eps: float, columns_by_rank: Sequence[slice]) -> None:
        self._ops = build.ops
        self._group = build.tensor_group
        self._own = own = columns_by_rank[build.shard.rank]
        self._widths = sizes_of(columns_by_rank)
        size = gains.shape[1]
        self._gathers = any(columns.start % size for columns in columns_by_rank)
        self._norm = HeadsNorm(build, gains if self._gathers else gains[own.start // size : own.stop // size], eps)

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the result for a view, which it may overwrite."""
        if not self._gathers:
            self._norm(x)
            return x
        whole = self._group.all_gather(self._ops.join([x]), self._widths)
        self._norm(whole)
        return self._ops.join([whole[:, self._own]])
