"""Translates a checkpoint's tensors into those of a Llama, under whose names the layers take their weights.

A stored tensor may hold several of them: Q, K and V joined, gate and up joined, or all experts stacked. Each
sublayer's spec says how its projections may be joined.
"""

import itertools
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.sublayer import JoinedTensor

if TYPE_CHECKING:
    from torch import Tensor

    from tune.kernels.quantized.weight import Weight


@dataclass(frozen=True, kw_only=True)
class TensorSlice:
    """Where a weight lies in a stored tensor. By default, it is the whole tensor."""

    rows: slice | None = None  # of each run
    runs: int = 1  # equal parts along the outputs, as when Q, K and V are interleaved head by head
    is_transposed: bool = False
    expert: int | None = None  # in a tensor that stacks them
    inputs: int | None = None  # of a stacked expert. Qwen3-VL's come both ways round, which only the shape tells.

    def of_weight(self, weight: "Weight") -> "Weight":
        """Like `of`, also for a quantized matrix. That is never stored transposed or stacked."""
        import torch

        if isinstance(weight, torch.Tensor):
            return self.of(weight)
        if self.rows is None:
            return weight
        if self.runs == 1:
            return weight[self.rows]
        return weight.take_rows(self.of(torch.arange(len(weight))))

    def of(self, tensor: "Tensor") -> "Tensor":
        """Cuts the weight out. A tensor of the wrong shape is returned uncut, for the caller's check to refuse."""
        if self.expert is not None and tensor.dim() in (2, 3) and self.expert < len(tensor):
            tensor = tensor[self.expert]
        if tensor.dim() == 2 and (self.is_transposed or tensor.shape[0] == self.inputs != tensor.shape[1]):
            tensor = tensor.mT
        if self.rows is None or not tensor.dim() or len(tensor) % self.runs:
            return tensor
        return tensor.reshape(self.runs, -1, *tensor.shape[1:])[:, self.rows].flatten(0, 1)


def slices_of(stored_name: str, model: ModelSpec) -> dict[str, TensorSlice]:
    """Returns the weights that a stored tensor holds, by their names in a Llama."""
    is_transposed = bool(model.names.transposed and re.search(model.names.transposed, stored_name))
    name = stored_name
    for pattern, replacement in model.names.renames:
        name = re.sub(pattern, replacement, name)
    if not name:
        return {}
    if not name.startswith(("model.", "lm_head.")):
        name = f"model.{name}"
    whole = TensorSlice(is_transposed=is_transposed)
    found = re.fullmatch(r"(model\.layers\.(\d{1,9})\.)(.*)", name)
    if not found or int(found[2]) >= model.num_layers:
        return {name: whole}
    layer = model.layers[int(found[2])]
    slices: dict[str, TensorSlice] = {}
    for own_name, part in (_stacked_experts(found[3], layer, model.hidden_size, whole) or {found[3]: whole}).items():
        slices |= _projections_in(own_name, layer, part, model.names.interleaves_experts)
    return {found[1] + own_name: part for own_name, part in slices.items()}


def _stacked_experts(name: str, layer: LayerSpec, hidden_size: int, whole: TensorSlice) -> dict[str, TensorSlice]:
    """Returns each expert's part of a tensor that has those of all; or nothing, if it is not such a tensor."""
    found = re.fullmatch(r"mlp\.experts\.((?:gate_up|up|down)_proj)(_bias)?", name)
    if not found or not layer.moe:
        return {}
    kind = "bias" if found[2] else "weight"
    inputs = layer.moe.expert.intermediate_size if found[1] == "down_proj" else layer.moe.latent_size or hidden_size
    return {
        f"mlp.experts.{expert}.{found[1]}.{kind}": replace(whole, expert=expert, inputs=inputs)
        for expert in range(layer.moe.experts)
    }


def _projections_in(name: str, layer: LayerSpec, part: TensorSlice, interleaves: bool) -> dict[str, TensorSlice]:
    """Returns the projections that a tensor joins, or else the tensor itself."""
    module, _, kind = name.rpartition(".")
    joined: JoinedTensor | None
    if layer.moe and (expert := re.fullmatch(r"(mlp\.experts\.\d+)\.gate_up_proj", module)):
        (joined,) = layer.moe.expert.joined_tensors(expert[1])
        if interleaves:
            joined = JoinedTensor(module, dict.fromkeys(joined.rows, 1), runs=layer.moe.expert.intermediate_size)
    else:
        joined = next((each for each in layer.joined_tensors() if each.module == module), None)
    if not joined:
        return {name: part}
    starts = list(itertools.accumulate(joined.rows.values(), initial=0))[:-1]
    stops = [*starts[1:], None]  # the last takes all the rest, so that a tensor that is too large is noticed
    return {
        f"{projection}.{kind}": replace(part, rows=slice(start, stop), runs=joined.runs)
        for projection, start, stop in zip(joined.rows, starts, stops, strict=True)
    }
