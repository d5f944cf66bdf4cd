"""Turns a worker's part of a snapshot of the recurrent state into entries."""

from collections.abc import Sequence

from tune.engine.kv_cache.snapshot_keys import StoredSnapshot, block_keys
from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.blocks import BlockRun, Blocks, Layers
from tune.engine.kv_transfer.interface import Store


class SnapshotEntries:
    """The entries of snapshots: the state's blocks, the KV block in which a snapshot ends, and its marks.

    Each of the `state` parts is some of the bytes of all `num_state_blocks`. Marks are kept under `namespace`.
    """

    def __init__(self, namespace: bytes, state: Sequence[Layers], num_state_blocks: int, kv: Blocks) -> None:
        self.kv = kv
        self._namespace = namespace
        self._state = [Blocks([part]) for part in state]
        self._num_state_blocks = num_state_blocks

    def runs(self, snapshot: StoredSnapshot) -> list[BlockRun]:
        count = self._num_state_blocks
        hashes = block_keys(snapshot.key, len(snapshot.block_ids))
        of_state = [BlockRun(part, hashes[:count], snapshot.block_ids[:count]) for part in self._state]
        return [*of_state, BlockRun(self.kv, hashes[count:], snapshot.block_ids[count:])]

    def keys(self, snapshot_key: bytes, ends_inside_block: bool) -> list[str]:
        *of_state, of_kv = block_keys(snapshot_key, self._num_state_blocks + 1)
        keys = [key for part in self._state for key in part.keys_of(of_state)]
        return keys + self.kv.keys(of_kv) if ends_inside_block else keys

    def mark_keys(self, marks: Sequence[bytes]) -> list[str]:
        return [entries.key_of(self._namespace, mark, 0) for mark in marks]


class SnapshotsInStore:
    """The `StoreContents` of a real store, as far as one worker's entries go."""

    def __init__(self, snapshots: SnapshotEntries, store: Store) -> None:
        self._snapshots = snapshots
        self._store = store

    def has_blocks(self, hashes: Sequence[bytes]) -> list[bool]:
        return self._snapshots.kv.are_stored(hashes, self._store, lease=None)

    def has_marks(self, marks: Sequence[bytes]) -> list[bool]:
        return self._store.hold(self._snapshots.mark_keys(marks), None)

    def has_snapshot(self, key: bytes, ends_inside_block: bool) -> bool:
        return all(self._store.hold(self._snapshots.keys(key, ends_inside_block), None))
