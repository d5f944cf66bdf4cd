"""Translates a family's tensors into those of a Llama, by which the layers take them. It imports no torch."""

import itertools
import re
from typing import TYPE_CHECKING, NamedTuple

from tune.engine.models.spec.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor


class Part(NamedTuple):
    """Some of a tensor's outputs: from `start` to `stop` of each of its equal `runs`. A stop of 0 is the end."""

    start: int = 0
    stop: int | None = None
    runs: int = 1
    is_transposed: bool = False
    expert: int | None = None  # in a tensor that stacks them

    def of(self, tensor: "Tensor") -> "Tensor":
        if self.expert is not None and tensor.dim() == 3 and self.expert < len(tensor):
            tensor = tensor[self.expert]
        tensor = tensor.mT if self.is_transposed and tensor.dim() == 2 else tensor
        if self.stop is None or not tensor.dim() or len(tensor) % self.runs:  # whoever takes it checks its shape
            return tensor
        return tensor.reshape(self.runs, -1, *tensor.shape[1:])[:, self.start : self.stop or None].flatten(0, 1)


def parts_of(name: str, model: Architecture) -> dict[str, Part]:
    """Returns what a tensor of the checkpoint holds."""
    is_transposed = bool(model.transposed and re.search(model.transposed, name))
    for pattern, replacement in model.renames:
        name = re.sub(pattern, replacement, name)
    if not name:
        return {}
    name = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
    if model.mixture and (stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
        width = model.mixture.width
        parts = {"gate": Part(0, width), "up": Part(width, 0)} if stacked[2] == "gate_up" else {"down": Part()}
        return {
            f"{stacked[1]}.{expert}.{kind}_proj.weight": part._replace(expert=expert)
            for expert in range(model.mixture.experts)
            for kind, part in parts.items()
        }
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    for joined, runs, sizes in (
        (".qkv_proj.", 1, {"q": queries, "k": keys, "v": keys}),
        (".qkv_by_head.", model.heads, dict.fromkeys("qkv", model.head_size)),
        (".gate_up_proj.", 1, {"gate": model.mlp_width, "up": model.mlp_width}),
    ):
        if joined in name:
            starts = list(itertools.accumulate(sizes.values(), initial=0))[:-1]
            return {  # the last takes all the rest, so that a tensor that is too large is noticed
                name.replace(joined, f".{part}_proj."): Part(start, stop, runs, is_transposed)
                for part, start, stop in zip(sizes, starts, [*starts[1:], 0], strict=True)
            }
    return {name: Part(is_transposed=is_transposed)}
