"""What a KV connector needs of a store."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

STORE_IS_FULL = "kv_store.max_size has no room beside the entries that are leased"


class StoreUsage(NamedTuple):
    """How many bytes of entries a store holds, and how many leases."""

    size_bytes: int
    leases: int


class Store(Protocol):
    """A key-value store for KV entries. Beyond its size, it evicts the least recently used that no lease holds.

    Any thread may call it. A call raises OSError if it fails, and may also hang.
    """

    def get(self, keys: Sequence[str]) -> Sequence[bytes | memoryview | None]:
        """Returns each key's entry or None, and marks the entries as used."""

    def hold(self, keys: Sequence[str], lease: str | None) -> list[bool]:
        """Returns which keys have an entry, and marks those as used.

        With a lease, the keys are safe from eviction until it is released or expires, even if their entries are put
        later. Each call renews the lease.
        """

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Raises OSError with STORE_IS_FULL if eviction cannot make room."""

    def delete(self, keys: Sequence[str]) -> None: ...
    def release(self, lease: str) -> None: ...
    def usage(self) -> StoreUsage: ...
