"""Translates a checkpoint's tensors into those of a Llama, under whose names the layers take their weights.

A stored tensor may hold several of them: Q, K and V joined, gate and up joined, or all experts stacked.
"""

import itertools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tune.engine.models.spec.layer import LayerSpec, MoeSpec
from tune.engine.models.spec.model import ModelSpec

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
        if self.expert is not None and tensor.dim() == 3 and self.expert < len(tensor):
            tensor = tensor[self.expert]
        if self.is_transposed and tensor.dim() == 2:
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
    layer = _layer_of(name, model)
    slices = (_stacked_experts(name, layer) or _joined_projections(name, layer, is_transposed)) if layer else {}
    return slices or {name: TensorSlice(is_transposed=is_transposed)}


def _layer_of(name: str, model: ModelSpec) -> LayerSpec | None:
    found = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return model.layers[int(found[1])] if found and int(found[1]) < model.num_layers else None


def _stacked_experts(name: str, layer: LayerSpec) -> dict[str, TensorSlice]:
    moe = layer.feed_forward
    found = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
    if not found or not isinstance(moe, MoeSpec):
        return {}
    size = moe.intermediate_size
    rows: dict[str, slice | None] = {"down": None}
    if found[2] == "gate_up":
        rows = {"gate": slice(size), "up": slice(size, None)}
    return {
        f"{found[1]}.{expert}.{part}_proj.weight": TensorSlice(rows=own_rows, expert=expert)
        for expert in range(moe.experts)
        for part, own_rows in rows.items()
    }


def _joined_projections(name: str, layer: LayerSpec, is_transposed: bool) -> dict[str, TensorSlice]:
    attention = layer.mixer
    queries = attention.heads * attention.head_size
    keys = attention.kv_heads * attention.head_size
    for joined, runs, sizes in (
        (".qkv_proj.", 1, {"q": queries, "k": keys, "v": keys}),
        (".qkv_by_head.", attention.heads, dict.fromkeys("qkv", attention.head_size)),
        (".gate_up_proj.", 1, dict.fromkeys(("gate", "up"), layer.feed_forward.intermediate_size)),
    ):
        if joined in name:
            starts = list(itertools.accumulate(sizes.values(), initial=0))[:-1]
            stops = [*starts[1:], None]  # the last takes all the rest, so that a tensor that is too large is noticed
            return {
                name.replace(joined, f".{part}_proj."): TensorSlice(
                    rows=slice(start, stop), runs=runs, is_transposed=is_transposed
                )
                for part, start, stop in zip(sizes, starts, stops, strict=True)
            }
    return {}
