"""Finds a matrix by its name in a Llama: the names that a quantization config may use for it, and its spec."""

import re

from tune.engine.models.quantization.methods.rules import Module, Role
from tune.engine.models.spec.model import ModelSpec, Renames
from tune.engine.models.spec.sublayer import Matrices

# In memory, transformers stacks the experts of every family.
_STACKED_EXPERTS: Renames = ((r"experts\.\d+\.(gate|up)_proj", "experts.gate_up_proj"), (r"experts\.\d+", "experts"))
_STACKED_WITHOUT_GATES: Renames = _STACKED_EXPERTS[1:]
_ROLES: dict[str, Role] = {
    "lm_head": "head",
    "model.embed_tokens": "embedding",
    "model.embed_tokens_per_layer": "embedding",
}


def module_of(weight_name: str, model: ModelSpec) -> Module | None:
    """Returns the module that holds a matrix; or None for a router or a table of positions, which always run wide."""
    name = weight_name.removesuffix(".weight")
    if name not in _ROLES and not name.endswith("_proj"):
        return None
    names = [_renamed(name, spelling) for spelling in model.names.spellings]
    if ".experts." in name:
        has_gates = next((layer.moe.expert.gated for layer in model.layers if layer.moe), True)
        names += [_renamed(each, _STACKED_EXPERTS if has_gates else _STACKED_WITHOUT_GATES) for each in names]
    return Module(tuple(dict.fromkeys(names)), _ROLES.get(name, "projection"))


def matrices_of(tensor_name: str, model: ModelSpec) -> Matrices | None:
    """Returns the spec of the matrix that a weight or a bias belongs to, if that is in a layer."""
    found = re.fullmatch(r"model\.layers\.(\d{1,9})\.(.*)\.\w+", tensor_name)
    if not found or int(found[1]) >= model.num_layers:
        return None
    own_name = re.sub(r"\.experts\.\d+\.", ".experts.0.", found[2])
    return next(
        (each for each in model.layers[int(found[1])].matrices(model.hidden_size) if each.name == own_name), None
    )


def _renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
