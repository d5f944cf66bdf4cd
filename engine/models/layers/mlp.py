"""The dense MLP."""

from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import Linear, RowParallelLinear, rows_of
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.kernels.interface import TokenBatch


class Mlp:
    """The sublayer that an MlpSpec describes. Each rank has some of its intermediate columns."""

    def __init__(self, build: BuildContext, spec: MlpSpec, name: str) -> None:
        self._ops = build.ops
        self._spec = spec
        # A gated SiLU is part of its matmul, unless adapters have to come in between.
        self._is_fused = spec.gated and spec.activation == "silu" and not build.adapters
        own = rows_of(build.shard.columns(spec.intermediate_size))
        sizes = {f"{name}.{part}": spec.intermediate_size for part in spec.up_names}
        self._up = Linear(
            build, build.hidden_size, sizes, bias=spec.bias, gated=self._is_fused, own_outputs=dict.fromkeys(sizes, own)
        )
        self._down = RowParallelLinear(
            build, f"{name}.down_proj", spec.intermediate_size, bias=spec.bias, own_inputs=own
        )

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        return self.apply(x, inputs.batch)

    def apply(self, x: Tensor, batch: TokenBatch | None = None) -> Tensor:
        """Without a batch, the rows need not be a step's tokens, and no adapter applies."""
        x = self._up(x, batch)
        if not self._is_fused:
            x = self._ops.activate(x, self._spec.activation, self._spec.gated)
        return self._down(x, batch)
