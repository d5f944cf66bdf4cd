"""A model's KV caches and rope tables on one worker, and which layer uses which."""

from collections.abc import Sequence

from tune.engine.models.layers.blocks import Context
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.shard import Shard
from tune.engine.protocol import EngineInfo
from tune.kernels.interface import CacheShape, Ops, TokenBatch


class KvCache:
    def __init__(self, model: Architecture, shard: Shard, info: EngineInfo, ops: Ops, positions: int) -> None:
        own, layers = shard.part_of(model), shard.layers(model.layers)
        shape = CacheShape(info.num_blocks + 1, info.block_size, own.kv_heads, own.head_size)  # one is for padding
        self.caches = [ops.cache(shape) for _ in range(info.groups.num_caches(model, layers))]
        self._places, ropes = info.groups.places(model, layers), list(map(model.rope_of, layers))
        tables = {rope: ops.vector(rope.table(positions)) if rope else None for rope in set(ropes)}
        self._ropes = [tables[rope] for rope in ropes]

    def contexts(self, batches: Sequence[TokenBatch]) -> list[Context]:
        """Takes a batch for each group, and returns a context for each layer."""
        layers = zip(self._places, self._ropes, strict=True)
        return [Context(batches[group], self.caches[cache], rope) for (group, cache), rope in layers]
