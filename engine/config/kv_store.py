"""The settings of the KV store."""

import re
from typing import Self
from urllib.parse import urlsplit

from pydantic import model_validator

from tune.engine.config.knobs import Duration, Section, Size, knob, memory_bytes

# The scheme of the kv_store.url by which engines are told of the store that tune has started for them.
EMBEDDED_STORE_SCHEME = "tune"


class KvStoreConfig(Section):
    """The store that carries KV from prefill to decode replicas, or that `cache.offload` saves to."""

    url: str | None = knob(
        None,
        "The Valkey or Redis server to use as the store, as redis://:PASSWORD@HOST:PORT. Without it, tune starts a "
        "store of its own.",
    )
    path: str | None = knob(None, "The folder that shared_storage keeps its entries in.", min_length=1)
    max_size: Size = knob(
        "2GiB", "The most that the store holds. Beyond it, the least recently used entries are evicted."
    )
    timeout: Duration = knob(
        "5s", "How long loading or saving a request's blocks may take. What has not arrived by then is recomputed."
    )
    lease: Duration = knob(
        "2m", "How long a prefilled prompt is protected from eviction if no decode replica loads it."
    )

    @property
    def max_bytes(self) -> int:
        return memory_bytes(self.max_size, 0)

    @model_validator(mode="after")
    def _has_a_known_url(self) -> Self:
        """The url is checked with the whole section, since a field's error would show the password."""
        if self.url is not None and not _is_store_url(self.url):
            raise ValueError("expected a url such as redis://HOST:PORT, rediss://HOST:PORT for TLS, or unix:///PATH")
        return self


def _is_store_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        if url.scheme == "unix":
            return bool(url.path)
        if url.scheme == EMBEDDED_STORE_SCHEME:
            return bool(url.port if url.hostname else url.path)
        is_redis = url.scheme in ("redis", "rediss", "valkey", "valkeys")
        return bool(is_redis and url.hostname and url.port != 0 and re.fullmatch("/?[0-9]*", url.path))
    except ValueError:
        return False
