"""Connects a worker's KV cache to the store, under keys that no engine with other numerics would use."""

import functools
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_cache.spec import CacheSpec, LatentCacheSpec, StateSpec
from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.blocks import Blocks, Layers
from tune.engine.kv_transfer.connector_worker import KvConnectorWorker
from tune.engine.kv_transfer.snapshots import SnapshotEntries
from tune.engine.kv_transfer.store import open_store
from tune.engine.models.drafts import files
from tune.engine.models.loading import hub
from tune.engine.models.spec.fallback import FallbackSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.shard import Shard
from tune.engine.protocol import EngineInfo
from tune.engine.worker.drafters import HeadsDrafter
from tune.engine.worker.kv_cache import KvCache
from tune.engine.worker.worker import Worker
from tune.kernels.interface import Ops

_STATE_ENTRY_BYTES = 1 << 20  # at most, unless one layer's page is larger. A whole state may be a single block.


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
    if isinstance(model, FallbackSpec):  # other code rounds otherwise, and may lay keys out otherwise
        weights = [weights, model.source.code]
    space_of = functools.partial(
        entries.namespace_of,
        weights,
        [ops.numerics, worker.info.dtype, sorted({pool.tensor for pool in config.pools})],
        config.cache.block_size,
        _rope_frequencies(model),
    )
    space = space_of(list(shard.layers(model.num_layers)))
    cache = worker.runner.kv_cache
    parts = _kv_parts(space, model, shard, cache, ops)
    # The cache of heads shares the target's blocks. A draft model has blocks of its own, and catches up by itself.
    if isinstance(worker.drafter, HeadsDrafter) and draft and draft.spec:
        heads_space = space_of(_identity_of_heads(config, draft))
        parts += _kv_parts(heads_space, draft.spec, shard.of_draft, worker.drafter.kv_cache, ops)
    blocks = Blocks(parts)
    snapshots = _snapshot_entries(space, shard, cache, worker.info, blocks)
    timeout_s = parse_duration_s(config.kv_store.timeout)
    return KvConnectorWorker(blocks, snapshots, open_store(config), ops.device, timeout_s)


def _identity_of_heads(config: EngineConfig, draft: files.DraftFiles) -> object:
    if config.speculative.method == "mtp":  # they are in the target's files, which every namespace names already
        return "mtp"
    assert draft.folder
    return entries.identity_of(draft.folder, [draft.folder / "config.json", *files.weight_files(draft.folder)])


def _rope_frequencies(model: ModelSpec) -> tuple[float, ...] | None:
    """Returns those of the model's main rope. They depend on model.max_model_len under LongRoPE."""
    rope = model.main_rope
    return rope.frequencies if rope else None


def _kv_parts(space: bytes, model: ModelSpec, shard: Shard, cache: KvCache, ops: Ops) -> list[Layers]:
    """Sorts the layers that have keys of their own by their number of KV heads. Latent caches come under 0."""
    caches = defaultdict[int, list[Tensor]](list)
    own_heads = {0: range(1)}  # every rank has the same latent vectors, so they share those entries
    for index, spec, view in zip(shard.layers(model.num_layers), cache.specs, cache.caches, strict=True):
        if isinstance(spec, LatentCacheSpec):
            assert view is not None
            caches[0].append(view[:, None])
        elif isinstance(spec, CacheSpec):
            attention = model.layers[index].attention
            assert attention
            _, own_heads[attention.kv_heads] = shard.heads(attention.heads, attention.kv_heads)
            caches[attention.kv_heads].append(ops.blocks(view))
    return [
        Layers(space if len(caches) == 1 else entries.namespace_of(space.hex(), count), own_heads[count], views)
        for count, views in caches.items()
    ]


def _snapshot_entries(
    space: bytes, shard: Shard, cache: KvCache, info: EngineInfo, kv: Blocks
) -> SnapshotEntries | None:
    """A state is stored as it lies in the pages, so its keys name all that decides that layout."""
    state = info.groups.state
    if not state:
        return None
    page_bytes = defaultdict[int, int](int)  # by tensor, as far as states reach
    for spec, slot in zip(cache.specs, cache.slots, strict=True):
        if slot and isinstance(spec, StateSpec):
            page_bytes[slot.tensor] = max(page_bytes[slot.tensor], slot.span.stop)
    pages = [cache.tensors[tensor][:, None, :size].view(torch.int64) for tensor, size in page_bytes.items()]
    layout = [info.backend, state.pages, state.layers, state.max_pending, list(page_bytes.values())]
    state_space = entries.namespace_of(space.hex(), "state", shard.rank, shard.ranks, layout)
    per_entry = max(_STATE_ENTRY_BYTES // max(page_bytes.values(), default=1), 1)
    parts = [
        Layers(entries.namespace_of(state_space.hex(), first, per_entry), range(1), pages[first : first + per_entry])
        for first in range(0, len(pages), per_entry)
    ]
    return SnapshotEntries(state_space, parts, state.blocks, kv)
