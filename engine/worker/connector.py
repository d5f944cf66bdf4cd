"""Connects a worker's KV cache to the store, under keys that no engine with other numerics would use."""

import functools
from pathlib import Path

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.blocks import Blocks, Layers
from tune.engine.kv_transfer.connector_worker import KvConnectorWorker
from tune.engine.kv_transfer.store import open_store
from tune.engine.models.drafts import files
from tune.engine.models.loading import hub
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.shard import Shard
from tune.engine.worker.drafters import HeadsDrafter
from tune.engine.worker.kv_cache import KvCache
from tune.engine.worker.worker import Worker
from tune.kernels.interface import Ops


def connect(
    config: EngineConfig,
    folder: Path | None,
    draft: files.DraftFiles | None,
    model: ModelSpec,
    shard: Shard,
    worker: Worker,
    ops: Ops,
) -> KvConnectorWorker:
    """The facts that name the entries are part of their stored format: any change makes stored entries unreachable."""
    if folder and config.model.load_format != "dummy":
        weights = entries.identity_of(folder)
        if config.model.overrides:
            weights = [weights, config.model.model_dump(mode="json")["overrides"]]
    else:
        weights = hub.read_config(config.model, folder)
    space_of = functools.partial(
        entries.namespace_of,
        weights,
        [ops.numerics, worker.info.dtype, sorted({pool.tensor for pool in config.pools})],
        config.cache.block_size,
        _rope_frequencies(model),
    )
    space = space_of(list(shard.layers(model.num_layers)))
    parts = [_layers(space, model, shard, worker.runner.kv_cache, ops)]
    # EAGLE's cache shares the target's blocks. A draft model has blocks of its own, and catches up by itself.
    if isinstance(worker.drafter, HeadsDrafter) and draft and draft.spec:
        heads_files = [draft.folder / "config.json", *files.weight_files(draft.folder)]
        space = space_of(entries.identity_of(draft.folder, heads_files))
        parts.append(_layers(space, draft.spec, shard.of_draft, worker.drafter.kv_cache, ops))
    return KvConnectorWorker(Blocks(parts), open_store(config), ops.device, parse_duration_s(config.kv_store.timeout))


def _rope_frequencies(model: ModelSpec) -> tuple[float, ...] | None:
    """Returns those of the model's main rope. They depend on model.max_model_len under LongRoPE."""
    rope = model.main_rope
    return rope.frequencies if rope else None


def _layers(space: bytes, model: ModelSpec, shard: Shard, cache: KvCache, ops: Ops) -> Layers:
    attention = model.layers[0].attention
    assert attention
    _, kv_heads = shard.heads(attention.heads, attention.kv_heads)
    return Layers(space, kv_heads, [ops.blocks(each) for each in cache.caches])
