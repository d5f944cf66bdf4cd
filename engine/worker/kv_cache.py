"""A model's KV cache tensors and rope tables on one worker, and which layer uses which."""

from collections.abc import Sequence

from tune.engine.models.layers.interface import CachedLayers, LayerInputs
from tune.engine.protocol import EngineInfo
from tune.kernels.interface import CacheQuantization, CacheShape, Ops, TokenBatch

_QUANTIZATIONS: dict[str, CacheQuantization] = {"int8": "int8", "fp8": "fp8"}


class KvCache:
    """The memory behind the core's block ids. It has one more block than the core knows of, for a step's padding."""

    def __init__(self, model: CachedLayers, info: EngineInfo, ops: Ops) -> None:
        specs = model.cache_specs()
        self.tensors = [
            ops.cache(
                CacheShape(
                    num_blocks=info.num_blocks + 1,
                    block_size=info.block_size,
                    kv_heads=spec.kv_heads,
                    head_size=spec.head_size,
                    quantization=_QUANTIZATIONS.get(spec.dtype),
                )
            )
            for spec in info.groups.tensors(specs, model.layer_range)
        ]
        self._slots = info.groups.slots(specs, model.layer_range)
        ropes = model.ropes()[model.layer_range.start : model.layer_range.stop]
        tables = {rope: ops.vector(rope.table(info.max_model_len)) for rope in set(ropes) if rope}
        self._rope_tables = [tables[rope] if rope else None for rope in ropes]

    def layer_inputs(self, batches: Sequence[TokenBatch]) -> list[LayerInputs]:
        """Takes a batch for each cache group, and returns the inputs of each of this worker's layers."""
        return [
            LayerInputs(batch=batches[slot.group], cache=self.tensors[slot.tensor], rope=rope)
            for slot, rope in zip(self._slots, self._rope_tables, strict=True)
        ]
