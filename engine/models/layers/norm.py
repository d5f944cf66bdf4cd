"""RMSNorm and LayerNorm."""

from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.spec.layer import NormSpec


def load_gains(build: BuildContext, spec: NormSpec, name: str, size: int) -> Tensor:
    return build.weights.take(f"{name}.weight", size).float() + spec.gain_offset


class Norm:
    """A norm over the hidden size, fused with the addition to the residual that comes before it."""

    def __init__(self, build: BuildContext, spec: NormSpec, name: str) -> None:
        self._ops = build.ops
        self._spec = spec
        self._gains = build.ops.vector(load_gains(build, spec, name, build.hidden_size))
        self._bias = None
        if spec.kind == "layer":
            self._bias = build.ops.vector(build.weights.take(f"{name}.bias", build.hidden_size))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Normalises x. Given a residual, it adds x to that in place, and normalises the sum."""
        if self._bias is None:
            return self._ops.rms_norm(x, self._gains, self._spec.eps, residual)
        return self._ops.layer_norm(x, self._gains, self._bias, self._spec.eps, residual, self._spec.replaces_residual)
