"""Refuses the settings of KV transfer under which a model's recurrent state could never be loaded."""

from collections.abc import Sequence

from tune.engine.config.knobs import format_bytes
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.kv_cache.spec import LayerCache, StateSpec, dtype_bytes


def check_state_transfer(config: EngineConfig, caches: Sequence[LayerCache]) -> None:
    """`caches` are those of the whole model, unsharded."""
    states = [cache for cache in caches if isinstance(cache, StateSpec)]
    if not states or not config.connector:
        return
    if len({pool.tensor for pool in config.pools}) > 1:
        raise ConfigError(
            "this model has recurrent layers, whose state passes only between pools of the same tensor size; "
            "remove disaggregation.prefill_tensor"
        )
    state_bytes = dtype_bytes("float32") * sum(state.floats(1 + config.speculative.most_drafts) for state in states)
    if state_bytes > config.kv_store.max_bytes:
        raise ConfigError(
            f"one request's recurrent state takes {format_bytes(state_bytes)}, and the KV store holds only "
            f"{format_bytes(config.kv_store.max_bytes)}; raise kv_store.max_size"
        )
