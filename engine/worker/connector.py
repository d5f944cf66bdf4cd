"""Gives a worker's caches a connector, under names that keep all other numerics apart."""

import functools
from pathlib import Path

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.blocks import Blocks, Layers
from tune.engine.kv_transfer.connector_worker import KvConnectorWorker
from tune.engine.kv_transfer.store import open_store
from tune.engine.models.drafts import files
from tune.engine.models.loading import checkpoint_files, hub
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.shard import Shard
from tune.engine.worker.assembly import Worker
from tune.engine.worker.drafters import HeadsDrafter
from tune.kernels.interface import Ops


def connect(
    config: EngineConfig,
    folder: Path | None,
    draft: files.DraftFiles | None,
    model: Architecture,
    shard: Shard,
    worker: Worker,
    ops: Ops,
) -> KvConnectorWorker:
    is_dummy = not folder or config.model.load_format == "dummy"
    weights = entries.identity_of(folder, checkpoint_files.weight_files(folder)) if folder and not is_dummy else None
    space_of = functools.partial(
        entries.space_of,
        weights or hub.read_config(config.model, folder),
        [ops.numerics, worker.runner.info.dtype, sorted({pool.tensor for pool in config.pools})],
        config.cache.block_size,
        model.rope and model.rope.frequencies,  # LongRoPE's depend on model.max_model_len
    )
    space, (_, heads) = space_of(list(shard.layers(model.layers))), shard.heads(model.heads, model.kv_heads)
    parts = [Layers(space, heads, list(map(ops.blocks, worker.runner.kv.caches)))]
    # A draft model has blocks of its own, and catches up by itself.
    if isinstance(worker.drafter, HeadsDrafter) and worker.drafter.kv and draft and draft.shape:
        space = space_of(entries.identity_of(draft.folder, files.weight_files(draft.folder)))
        _, heads = shard.of_draft.heads(draft.shape.heads, draft.shape.kv_heads)
        parts.append(Layers(space, heads, list(map(ops.blocks, worker.drafter.kv.caches))))
    return KvConnectorWorker(Blocks(parts), open_store(config), ops.device, parse_duration_s(config.kv_store.timeout))
