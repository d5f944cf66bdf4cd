"""The linear layers that follow the pooling."""

from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.spec.model import DenseSpec


class Dense:
    """The layer that a DenseSpec describes, from float32 to float32. It is small, so it is never split or quantized."""

    def __init__(self, build: BuildContext, spec: DenseSpec, name: str) -> None:
        weight = build.weights.take(f"{name}.weight", spec.outputs, spec.inputs)
        biases = [build.weights.take(f"{name}.bias", spec.outputs)] if spec.bias else []
        self._ops = build.ops
        self._matrix = build.ops.matrix([weight], biases)
        self._activation = spec.activation

    def __call__(self, x: Tensor) -> Tensor:
        ops = self._ops
        x = ops.logits(x.to(ops.activation_dtype), self._matrix)
        match self._activation:
            case "none":
                return x
            case "tanh":
                return ops.soft_cap(x, 1.0)
            case "relu":
                return x.relu()
            case kind:
                return ops.activate(x.to(ops.activation_dtype), kind, gated=False).float()
