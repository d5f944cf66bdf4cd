"""A mixture of experts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import ALL, Linear, rows_of
from tune.engine.models.layers.mlp import Mlp
from tune.engine.models.spec.feed_forward import MoeSpec
from tune.kernels.interface import Alone, ExpertActivation, Routing, TokenBatch
from tune.kernels.quantized.weight import Weight


class Moe:
    """The sublayer that a MoeSpec describes. Ranks split each expert as they do an MLP, and sum their results once."""

    def __init__(self, build: BuildContext, spec: MoeSpec, name: str) -> None:
        self._ops = build.ops
        self._tensor_group = build.tensor_group
        self._router = _Router(build, spec, name)
        self._experts = _Experts(build, spec, f"{name}.experts")
        size = build.hidden_size
        self._latent = None  # the projections to the experts' width, and back
        if spec.latent_size:
            self._latent = (
                Linear(build, size, {f"{name}.fc1_latent_proj": spec.latent_size}),
                Linear(build, spec.latent_size, {f"{name}.fc2_latent_proj": size}),
            )
        without_sum = replace(build, tensor_group=Alone())
        self._shared = Mlp(without_sum, spec.shared, f"{name}.shared_experts") if spec.shared else None
        gate = f"{name}.shared_expert_gate"
        self._shared_gate = Linear(build, size, {gate: 1}, precise=[gate]) if spec.gates_shared else None

    def __call__(self, x: Tensor, inputs: LayerInputs, routed_by: Tensor | None = None) -> Tensor:
        """The router reads x too, unless it is given something else."""
        batch = inputs.batch
        chosen, weights = self._router(x if routed_by is None else routed_by, batch)
        if self._latent:
            down, up = self._latent
            out = up(self._experts(down(x, batch), chosen, weights), batch)
        else:
            out = self._experts(x, chosen, weights)
        if self._shared:
            shared = self._shared(x, inputs)
            if self._shared_gate:
                self._ops.gate(shared, self._shared_gate(x, batch), "sigmoid")
            self._ops.scale_and_add(out, 1.0, shared)
        return self._tensor_group.all_reduce(out)


class _Router:
    """Chooses each token's experts, and their weights."""

    def __init__(self, build: BuildContext, spec: MoeSpec, name: str) -> None:
        ops = self._ops = build.ops
        router = spec.router
        take = build.weights.take
        biases = [take(f"{name}.gate.bias", spec.experts)] if router.has_bias else []
        self._matrix = ops.matrix([take(f"{name}.gate.weight", spec.experts, build.hidden_size)], biases)
        gains = (
            take(f"{name}.gate.per_expert_scale", spec.experts).float()
            if router.has_gains
            else torch.ones(spec.experts)
        )
        choice_bias = take(f"{name}.gate.e_score_correction_bias", spec.experts) if router.has_choice_bias else None
        self._routing = Routing(
            choices=router.experts_per_token,
            normalises=router.normalises,
            scoring=router.scoring,
            gains=ops.vector(gains * router.scale) if router.has_gains or router.scale != 1 else None,
            bias=None if choice_bias is None else ops.vector(choice_bias),
            groups=router.groups,
            chosen_groups=router.chosen_groups,
        )

    def __call__(self, x: Tensor, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        return self._ops.route(self._ops.logits(x, self._matrix), self._routing, batch)


class _Experts:
    """The routed experts. With expert parallelism, each replica has some, and runs them on all replicas' tokens."""

    def __init__(self, build: BuildContext, spec: MoeSpec, name: str) -> None:
        self._ops = build.ops
        self._shard = build.shard
        self._expert_group = build.expert_group
        mlp = spec.expert
        width = spec.latent_size or build.hidden_size
        inner = mlp.intermediate_size
        own = build.shard.experts(spec.experts)
        columns = rows_of(build.shard.columns(inner))
        take = build.weights.take

        def ups(index: int) -> Sequence[Weight]:
            return [build.matrix(f"{name}.{own[index]}.{part}", inner, width, (columns, ALL)) for part in mlp.up_names]

        def up_biases(index: int) -> Sequence[Tensor]:
            return [take(f"{name}.{own[index]}.{part}.bias", inner)[columns] for part in mlp.up_names]

        def down(index: int) -> Sequence[Weight]:
            return [build.matrix(f"{name}.{own[index]}.down_proj", width, inner, (ALL, columns))]

        def down_bias(index: int) -> Sequence[Tensor]:
            bias = take(f"{name}.{own[index]}.down_proj.bias", width)
            return [torch.zeros_like(bias) if build.shard.rank else bias]  # the ranks' results are summed

        self._activation = None  # a gated SiLU is part of its matmul
        if spec.swiglu_limit or not mlp.gated or mlp.activation != "silu":
            self._activation = ExpertActivation(
                kind=mlp.activation, gated=mlp.gated, limit=spec.swiglu_limit, sharpness=spec.swiglu_sharpness
            )
        self._up = build.ops.stack(len(own), ups, gated=not self._activation, biases_of=up_biases if mlp.bias else None)
        self._down = build.ops.stack(len(own), down, biases_of=down_bias if mlp.bias else None)
        self._first = own.start
        if len(own) < spec.experts:
            build.weights.skip((f"{name}.",))

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        ops = self._ops
        outputs = ops.experts(
            self._gather(x), self._gather(chosen), self._up, self._down, self._first, self._activation
        )
        # Only one replica has each expert's output, so summing those is exact. Summing blends moves fewer bytes.
        if ops.is_invariant:
            return ops.blend(self._sum_for_own_tokens(outputs), weights)
        weights = self._gather(weights).view(-1, chosen.shape[1])
        blends = ops.blend(outputs.view(len(weights), -1), weights).view(len(x), -1)
        return self._sum_for_own_tokens(blends).contiguous()

    def _gather(self, x: Tensor) -> Tensor:
        """Puts all replicas' rows side by side."""
        return self._expert_group.all_gather(x, [x.shape[1]] * self._shard.replicas)

    def _sum_for_own_tokens(self, x: Tensor) -> Tensor:
        return self._expert_group.all_reduce(x).chunk(self._shard.replicas, 1)[self._shard.replica]
