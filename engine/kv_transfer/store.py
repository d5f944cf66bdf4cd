"""What a connector needs of the place where entries are kept."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from tune.engine.config.schema import EngineConfig


class Usage(NamedTuple):
    size_bytes: int
    leases: int


class Store(Protocol):
    """Beyond its size, it drops the least recently used entries that no lease holds.

    Any thread may call it. A call raises OSError if it fails, and may also hang.
    """

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def hold(self, keys: Sequence[str], lease: str | None) -> list[bool]:
        """Says which are there, and marks them as used. A lease is renewed, and also holds those that come later."""

    def put(self, entries: Mapping[str, bytes]) -> None: ...
    def delete(self, keys: Sequence[str]) -> None: ...
    def release(self, lease: str) -> None: ...
    def usage(self) -> Usage: ...


FULL = "kv_store.max_size has no room beside the entries that are leased"


def open_store(config: EngineConfig) -> Store:
    if config.connector == "shared_storage":
        from tune.engine.kv_transfer.folder import FolderStore

        return FolderStore(config.kv_store)
    from tune.engine.kv_transfer.service import ServiceStore

    return ServiceStore(config.kv_store)
