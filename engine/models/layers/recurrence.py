"""The recurrent mixers. Each projects its input, convolves that over the latest tokens, and most then run a scan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import Linear, RowParallelLinear, rows_of
from tune.engine.models.layers.norm import HeadsNorm, ShardedNorm, load_gains
from tune.engine.models.spec.recurrence import (
    DeltaNetSpec,
    Mamba1Spec,
    Mamba2Spec,
    RecurrenceSpec,
    ShortConvolutionSpec,
)
from tune.engine.models.spec.shard import Shard
from tune.kernels.interface import Convolution, PagedState, Scan, ScanInputs
from tune.kernels.state_layout import ScanShape

_UNIT_LENGTH_EPS = 1e-6  # is added to the squared length of the delta net's queries and keys


class GatedDeltaNet:
    """The mixer that a DeltaNetSpec describes. Each rank has some heads."""

    def __init__(self, build: BuildContext, spec: DeltaNetSpec, name: str) -> None:
        self._ops = build.ops
        self._own_spec = own_spec = spec.sharded(build.shard)
        heads, keys, values = _own_parts(spec.scan, build.shard)
        own = {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}
        self._input = _input_projections(build, spec, own, f"{name}.{{}}_proj")
        channels = [(spec.input_sizes[part], own[part]) for part in "qkv"]
        self._convolution = _convolution(build, f"{name}.conv1d", spec.taps, channels, has_bias=False, has_silu=True)
        self._scan = Scan(
            shape=own_spec.scan,
            rates=_rates(build, name, spec.scan.heads, heads),
            step_biases=build.ops.vector(build.weights.take(f"{name}.dt_bias", spec.scan.heads)[heads]),
        )
        # Keys get the length 1, and queries 1 over the root of their size.
        size = spec.scan.key_size
        lengths = torch.tensor([1 / size, size**-0.5]).repeat_interleave(own_spec.scan.groups)
        self._qk_norm = HeadsNorm(build, lengths[:, None].expand(-1, size), _UNIT_LENGTH_EPS / size)
        gains = load_gains(build, spec.norm, f"{name}.norm", spec.scan.head_size)
        self._output_norm = HeadsNorm(build, gains.expand(own_spec.scan.heads, -1), spec.norm.eps)
        self._output = RowParallelLinear(
            build, f"{name}.out_proj", spec.scan.value_width, bias=False, own_inputs=values
        )

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        ops = self._ops
        qkv_sizes = self._input.own_sizes[:3]
        qkv, gates, strengths, steps = self._input(x, inputs.batch).split(
            [sum(qkv_sizes), *self._input.own_sizes[3:]], 1
        )
        qkv = ops.convolve(qkv, self._convolution, _history(self._own_spec, inputs), inputs.batch)
        self._qk_norm(qkv)
        queries, keys, values = qkv.split(qkv_sizes, 1)
        scanned = ScanInputs(queries=queries, keys=keys, values=values, steps=steps, strengths=strengths)
        out = ops.scan(scanned, self._scan, inputs.cache, inputs.batch)
        self._output_norm(out)
        ops.gate(out, gates, "silu")
        return self._output(out, inputs.batch)


class Mamba2:
    """The mixer that a Mamba2Spec describes. Each rank has some heads."""

    def __init__(self, build: BuildContext, spec: Mamba2Spec, name: str) -> None:
        self._ops = build.ops
        self._own_spec = spec.sharded(build.shard)
        scan = spec.scan
        heads, keys, values = _own_parts(scan, build.shard)
        own = {"z": values, "x": values, "b": keys, "c": keys, "dt": heads}
        self._input = _input_projections(build, spec, own, f"{name}.in_{{}}_proj")
        channels = [(spec.input_sizes[part], own[part]) for part in "xbc"]
        self._convolution = _convolution(
            build, f"{name}.conv1d", spec.taps, channels, has_bias=spec.convolution_bias, has_silu=True
        )
        self._scan = Scan(
            shape=self._own_spec.scan,
            rates=_rates(build, name, scan.heads, heads),
            step_biases=build.ops.vector(build.weights.take(f"{name}.dt_bias", scan.heads)[heads]),
            step_limits=spec.step_limits,
            skips=build.ops.vector(build.weights.take(f"{name}.D", scan.heads)[heads]),
        )
        gains = load_gains(build, spec.norm, f"{name}.norm", scan.value_width).view(scan.groups, -1)
        values_by_rank = [_own_parts(scan, shard)[2] for shard in build.shard.of_each_rank]
        self._output_norm = ShardedNorm(build, gains, spec.norm.eps, values_by_rank)
        self._output = RowParallelLinear(build, f"{name}.out_proj", scan.value_width, bias=spec.bias, own_inputs=values)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        ops = self._ops
        gate_size, *convolved_sizes, step_size = self._input.own_sizes
        gates, convolved, steps = self._input(x, inputs.batch).split([gate_size, sum(convolved_sizes), step_size], 1)
        convolved = ops.convolve(convolved, self._convolution, _history(self._own_spec, inputs), inputs.batch)
        values, keys, queries = convolved.split(convolved_sizes, 1)
        scanned = ScanInputs(queries=queries, keys=keys, values=values, steps=steps)
        out = ops.scan(scanned, self._scan, inputs.cache, inputs.batch)
        ops.gate(out, gates, "silu")
        return self._output(self._output_norm(out), inputs.batch)


class Mamba1:
    """The mixer that a Mamba1Spec describes. Each rank has some channels, from which all sum the key and the query."""

    def __init__(self, build: BuildContext, spec: Mamba1Spec, name: str) -> None:
        ops = self._ops = build.ops
        self._own_spec = spec.sharded(build.shard)
        self._tensor_group = build.tensor_group
        take = build.weights.take
        own = rows_of(build.shard.columns(spec.channels))
        self._input = _input_projections(build, spec, dict.fromkeys("xz", own), f"{name}.in_{{}}_proj")
        self._convolution = _convolution(
            build, f"{name}.conv1d", spec.taps, [(spec.channels, own)], has_bias=spec.convolution_bias, has_silu=True
        )
        self._selected_sizes = {"dt": spec.step_rank, "b": spec.key_size, "c": spec.key_size}
        selected = {f"{name}.x_proj": sum(self._selected_sizes.values())}
        self._select = Linear(build, spec.channels, selected, own_inputs=own, precise=selected)
        self._norms = [
            HeadsNorm(build, load_gains(build, spec.norm, f"{name}.{part}_layernorm", size)[None], spec.norm.eps)
            for part, size in self._selected_sizes.items()
        ]
        steps = f"{name}.dt_proj"
        self._to_steps = Linear(
            build, spec.step_rank, {steps: spec.channels}, own_outputs={steps: own}, precise=[steps]
        )
        self._scan = Scan(
            shape=self._own_spec.scan,
            rates=ops.vector(-take(f"{name}.A_log", spec.channels, spec.key_size)[own].float().exp().T),
            step_biases=ops.vector(take(f"{steps}.bias", spec.channels)[own]),
            skips=ops.vector(take(f"{name}.D", spec.channels)[own]),
        )
        self._output = RowParallelLinear(build, f"{name}.out_proj", spec.channels, bias=spec.bias, own_inputs=own)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        ops = self._ops
        batch = inputs.batch
        values, gates = self._input(x, batch).chunk(2, 1)
        values = ops.convolve(values, self._convolution, _history(self._own_spec, inputs), batch)
        selected = self._tensor_group.all_reduce(self._select(values, batch))
        narrow_steps, keys, queries = parts = selected.split(list(self._selected_sizes.values()), 1)
        for norm, part in zip(self._norms, parts, strict=True):
            norm(part)
        steps = self._to_steps(ops.join([narrow_steps]), batch)
        scanned = ScanInputs(queries=queries, keys=keys, values=values, steps=steps)
        out = ops.scan(scanned, self._scan, inputs.cache, batch)
        ops.gate(out, gates, "silu")
        return self._output(out, batch)


class ShortConvolution:
    """The mixer that a ShortConvolutionSpec describes. Each rank has some channels."""

    def __init__(self, build: BuildContext, spec: ShortConvolutionSpec, name: str) -> None:
        self._ops = build.ops
        own = rows_of(build.shard.columns(spec.channels))
        self._input = _input_projections(build, spec, dict.fromkeys("bcx", own), f"{name}.in_{{}}_proj")
        self._convolution = _convolution(
            build, f"{name}.conv", spec.taps, [(spec.channels, own)], has_bias=spec.bias, has_silu=False
        )
        self._output = RowParallelLinear(build, f"{name}.out_proj", spec.channels, bias=spec.bias, own_inputs=own)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        input_gates, output_gates, values = self._input(x, inputs.batch).chunk(3, 1)
        self._ops.gate(values, input_gates, "identity")
        out = self._ops.convolve(values, self._convolution, inputs.cache, inputs.batch)
        self._ops.gate(out, output_gates, "identity")
        return self._output(out, inputs.batch)


def _own_parts(scan: ScanShape, shard: Shard) -> tuple[slice, slice, slice]:
    """Returns a rank's heads, its columns of the keys, and its columns of the values."""
    heads, groups = shard.heads(scan.heads, scan.groups)
    return rows_of(heads), rows_of(groups, scan.key_size), rows_of(heads, scan.head_size)


def _input_projections(build: BuildContext, spec: RecurrenceSpec, own: Mapping[str, slice], pattern: str) -> Linear:
    """Loads the spec's first matrices as one product. `own` has this rank's rows of each, by its part of `pattern`."""
    matrices = dict(zip(map(pattern.format, own), spec.matrices(build.hidden_size), strict=False))
    return Linear(
        build,
        build.hidden_size,
        {name: each.shape.outputs for name, each in matrices.items()},
        bias=any(each.has_bias for each in matrices.values()),
        own_outputs=dict(zip(matrices, own.values(), strict=True)),
        precise=[name for name, each in matrices.items() if each.is_precise],
    )


def _convolution(
    build: BuildContext, name: str, taps: int, parts: Sequence[tuple[int, slice]], *, has_bias: bool, has_silu: bool
) -> Convolution:
    """Its channels are in `parts`, each given as its size and this rank's share of it."""
    sizes = [size for size, _ in parts]

    def own(tensor: Tensor) -> Tensor:
        return torch.cat([part[share] for part, (_, share) in zip(tensor.split(sizes), parts, strict=True)])

    weights = own(build.weights.take(f"{name}.weight", sum(sizes), 1, taps))[:, 0].T
    bias = build.ops.vector(own(build.weights.take(f"{name}.bias", sum(sizes)))) if has_bias else None
    return Convolution(weights=build.ops.vector(weights), bias=bias, has_silu=has_silu)


def _rates(build: BuildContext, name: str, heads: int, own: slice) -> Tensor:
    return build.ops.vector(-build.weights.take(f"{name}.A_log", heads)[None, own].float().exp())


def _history(own_spec: DeltaNetSpec | Mamba1Spec | Mamba2Spec, inputs: LayerInputs) -> PagedState:
    """Returns the convolution's part of a layer's state. It follows the scan's, which thereby begins on a page."""
    state: PagedState = inputs.cache
    return replace(state, offset=own_spec.scan.state_floats(state.max_pending))
