"""Opens the store that a config names."""

from urllib.parse import urlsplit

from tune.engine.config.kv_store import EMBEDDED_STORE_SCHEME
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer.folder_store import FolderStore
from tune.engine.kv_transfer.interface import Store


def open_store(config: EngineConfig) -> Store:
    settings = config.kv_store
    if config.connector == "shared_storage":
        return FolderStore(settings)
    if urlsplit(settings.url or "").scheme == EMBEDDED_STORE_SCHEME:
        from tune.engine.kv_transfer.embedded_client import EmbeddedStoreClient  # a lone worker runs without ZMQ

        return EmbeddedStoreClient(settings)
    from tune.engine.kv_transfer.redis_store import RedisStore  # the library is slow to import

    return RedisStore(settings)
