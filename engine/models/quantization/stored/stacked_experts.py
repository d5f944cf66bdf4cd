"""Turns the quantized tensors that hold all of a layer's experts into those of one module for each expert."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from torch import Tensor

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.stored.module_names import matrices_of
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.tensor_names import slices_of

TensorReaders = Mapping[str, Callable[[], Tensor]]

# Such as `experts.down_proj`, `experts.down_proj_scale_inv`, `experts.down_proj.weight_scale`, or Granite's
# `block_sparse_moe.output_linear.weight`. Biases are never quantized, and stay stacked.
_STACKED = re.compile(
    r"(?P<parent>.*)(?:\.experts|(?<=block_sparse_moe))\.(?P<projection>(?:gate_up|up|down)_proj|(?:in|out)put_linear)"
    r"(?![._]bias)(?:[._](?:weight_?)?(?P<part>\w*))?"
)
_PARTS = {"": "weight", "blocks": "weight", "scales": "weight_scale"}  # the last two are gpt-oss's


def unstacked(stored: TensorReaders, model: ModelSpec) -> TensorReaders:
    """Replaces each stack of quantized experts. All other tensors are passed on."""
    stacks: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)  # the names of each one's tensors, by part
    for name in stored:
        if model.num_experts and (found := _STACKED.fullmatch(name)):
            part = _PARTS.get(found["part"] or "", f"weight_{found['part']}")
            stacks[found["parent"], found["projection"]][part] = name
    tensors = dict(stored)
    for (parent, projection), names in stacks.items():
        if names.keys() == {"weight"} and stored[names["weight"]]().itemsize > 1:
            continue
        is_transposed = _is_transposed(names.get("weight"), stored, f"{parent}.experts.0.{projection}", model)
        for part, name in names.items():
            read = tensors.pop(name)
            for expert in range(model.num_experts):
                own = functools.partial(_of_expert, name, read, expert, model.num_experts, is_transposed)
                tensors[f"{parent}.experts.{expert}.{projection}.{part}"] = own
    return tensors


def _is_transposed(codes_name: str | None, stored: TensorReaders, first_module: str, model: ModelSpec) -> bool:
    """Says whether a stack has a column for each output, as Qwen3-VL's in FP8 and gpt-oss's from ModelOpt have.

    The shape of the codes tells, unless they are square. Then they lie as the family's floats do.
    """
    shape = stored[codes_name]().shape if codes_name else ()
    if not codes_name or len(shape) != 3:
        return False
    if shape[1] == shape[2]:
        return bool(model.names.transposed and re.search(model.names.transposed, codes_name))
    joined = (matrices_of(name, model) for name in slices_of(f"{first_module}.weight", model))
    return shape[2] == sum(each.shape.outputs for each in joined if each)


def _of_expert(name: str, read: Callable[[], Tensor], expert: int, experts: int, is_transposed: bool) -> Tensor:
    """Returns one expert's part of a stacked tensor, with a row for each output. The experts may share a scale."""
    tensor = read()
    if name.endswith("_shape") and tensor.shape == (3,):
        return tensor[1:]
    if tensor.numel() == 1:
        return tensor
    if len(tensor) != experts:
        raise ConfigError(
            f"the tensor {name:.200} has shape {tuple(tensor.shape)!s:.80}, but there are {experts} experts"
        )
    if name.endswith("_blocks") and tensor.dim() == 4:  # [experts, outputs, groups, bytes of a group]
        return tensor[expert].flatten(1)
    return tensor[expert].T if is_transposed and tensor.dim() == 3 else tensor[expert]
