"""A worker's room for adapters. The buffers never move, so a captured step sees whatever is loaded into them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from tune.engine.config.schema import LoraConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.models.lora import lora_files
from tune.engine.models.spec.model import ModelSpec
from tune.engine.protocol import Adapter
from tune.kernels.interface import LowRank, Ops


class _Projection(NamedTuple):
    """Where one projection's adapters lie in the buffers, and which part of them this rank holds."""

    buffers: LowRank
    part: int  # among the projections that are joined into one matrix
    columns: slice  # of the buffers' outputs
    own_outputs: slice
    own_inputs: slice


class AdapterBank:
    """The LoRA slots of one worker: buffers beside each matrix, into which adapters are loaded."""

    def __init__(self, settings: LoraConfig, model: ModelSpec, ops: Ops) -> None:
        self._slots = settings.slots
        self._max_rank = settings.max_lora_rank
        self._model = model
        self._ops = ops
        self._projections: dict[str, _Projection] = {}
        self._loaded: dict[int, str] = {}  # each slot's digest

    def attach(self, own: Mapping[str, slice], own_inputs: slice, shapes: Sequence[torch.Size]) -> LowRank | None:
        """Returns new buffers for a matrix of joined projections, or None if it is not a layer's.

        `own` has this rank's outputs of each projection, by name, and `shapes` the sizes of those parts.
        """
        if not next(iter(own)).startswith("model.layers."):
            return None
        device = self._ops.device
        dtype = self._ops.dtype
        ends = list(itertools.accumulate(shape[0] for shape in shapes))
        buffers = LowRank(
            torch.tensor(ends, dtype=torch.int32).to(device.place),
            torch.zeros(self._slots, len(own), dtype=torch.int32, device=device.place),
            device.reserve((self._slots, len(own), self._max_rank, shapes[0][1]), dtype),
            device.reserve((self._slots, self._max_rank, ends[-1]), dtype),
        )
        for part, (name, end) in enumerate(zip(own, ends, strict=True)):
            self._projections[name] = _Projection(
                buffers, part, slice(end - shapes[part][0], end), own[name], own_inputs
            )
        return buffers

    def load(self, slot: int, adapter: Adapter) -> str | None:
        """Loads an adapter into a slot, unless it is there already. Returns why it cannot be loaded, or None."""
        if self._loaded.get(slot) == adapter.digest:
            return None
        try:
            folder = lora_files.folder_of(adapter)
            targets = lora_files.targets_of(folder, self._model, self._max_rank)
            tensors = load_file(folder / lora_files.WEIGHTS_FILE)
        except (ConfigError, EngineError, OSError, SafetensorError) as error:
            return f"the adapter cannot be loaded: {str(error).removeprefix('model.name: ')}"
        for name, (buffers, part, columns, own_outputs, own_inputs) in self._projections.items():
            target = targets.get(name)
            rank = len(tensors[target.down]) if target else 0
            buffers.ranks[slot, part] = rank
            if target:
                buffers.down[slot, part, :rank] = tensors[target.down][:, own_inputs]
                up = target.part.of(tensors[target.up])[own_outputs]
                buffers.up[slot, :rank, columns] = up.T.float() * target.scale
        self._loaded[slot] = adapter.digest
        return None
