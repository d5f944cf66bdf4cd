"""The feed-forward sublayers: a dense MLP, and a mixture of experts."""

from collections.abc import Sequence

from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import ALL, Linear, RowParallelLinear, rows_of
from tune.engine.models.spec.layer import MlpSpec, MoeSpec
from tune.kernels.interface import TokenBatch
from tune.kernels.quantized.weight import Weight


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


class Moe:
    """The sublayer that a MoeSpec describes.

    Ranks split each expert as they do an MLP. With expert parallelism, each replica has some of the experts, and runs
    them on the tokens of all replicas.
    """

    def __init__(self, build: BuildContext, spec: MoeSpec, name: str) -> None:
        self._ops = build.ops
        self._spec = spec
        self._shard = build.shard
        self._tensor_group = build.tensor_group
        self._expert_group = build.expert_group
        own = build.shard.experts(spec.experts)
        columns = rows_of(build.shard.columns(spec.intermediate_size))

        def gate_and_up(index: int) -> Sequence[Weight]:
            modules = (f"{name}.experts.{own[index]}.{part}_proj" for part in ("gate", "up"))
            return [build.matrix(each, spec.intermediate_size, build.hidden_size, (columns, ALL)) for each in modules]

        def down(index: int) -> Sequence[Weight]:
            module = f"{name}.experts.{own[index]}.down_proj"
            return [build.matrix(module, build.hidden_size, spec.intermediate_size, (ALL, columns))]

        # The router is never quantized, since a small error there picks another expert.
        self._router = build.ops.matrix([build.weights.take(f"{name}.gate.weight", spec.experts, build.hidden_size)])
        self._gate_up = build.ops.stack(len(own), gate_and_up, gated=True)
        self._down = build.ops.stack(len(own), down)
        self._first_expert = own.start
        build.weights.skip(tuple(f"{name}.experts.{index}." for index in range(spec.experts) if index not in own))

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        ops = self._ops
        per_token = self._spec.experts_per_token
        chosen, weights = ops.route(ops.logits(x, self._router), per_token, self._spec.normalises, inputs.batch)
        outputs = ops.experts(self._gather(x), self._gather(chosen), self._gate_up, self._down, self._first_expert)
        # Only one replica has each expert's output, so summing those is exact. Summing blends moves fewer bytes.
        if ops.is_invariant:
            blended = ops.blend(self._sum_for_own_tokens(outputs), weights)
        else:
            weights = self._gather(weights).view(-1, per_token)
            blends = ops.blend(outputs.view(len(weights), -1), weights).view(len(x), -1)
            blended = self._sum_for_own_tokens(blends).contiguous()
        return self._tensor_group.all_reduce(blended)

    def _gather(self, x: Tensor) -> Tensor:
        """Puts all replicas' rows side by side."""
        return self._expert_group.all_gather(x, [x.shape[1]] * self._shard.replicas)

    def _sum_for_own_tokens(self, x: Tensor) -> Tensor:
        return self._expert_group.all_reduce(x).chunk(self._shard.replicas, 1)[self._shard.replica]
