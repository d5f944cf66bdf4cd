"""The prefix cache of recurrent states: finds the snapshots that a request could go on from.

A snapshot's blocks are published in the pool under hashes of their own, and are evicted like any others. It may end at
any token. So an index tells, for the hash of a prefix's full blocks, how far the snapshots reach beyond them.
"""

from collections.abc import Iterator

from tune.engine.kv_cache.block_pool import BlockPool
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.request_blocks import CachedRequest, Snapshot
from tune.engine.kv_cache.snapshot_keys import SnapshotEnd, StoredSnapshot, block_keys


class SnapshotIndex:
    """Publishes snapshots, and looks them up."""

    def __init__(self, pool: BlockPool, groups: CacheGroups, block_size: int) -> None:
        assert groups.state
        self._pool = pool
        self._block_size = block_size
        self._state_blocks = groups.state.blocks
        self._paged_groups = groups.num_paged
        # By the hash of the full blocks, and then by each snapshot's key. Some may have been evicted since.
        self._ends: dict[bytes, dict[bytes, SnapshotEnd]] = {}
        self._until_sweep = 0

    def num_blocks(self, length: int) -> int:
        """Returns the size of a snapshot after so many tokens."""
        return self._state_blocks + (self._paged_groups if length % self._block_size else 0)

    def publish(self, request: CachedRequest, snapshot: Snapshot) -> None:
        end = SnapshotEnd(snapshot.length, snapshot.settled)
        key = self._key(request, end)
        for block, block_key in zip(snapshot.block_ids, self._block_keys(key, end), strict=True):
            self._pool.publish(block, block_key)
        self._ends.setdefault(self._hash_of_full_blocks(request, end.length), {})[key] = end
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self._sweep()

    def matches(self, request: CachedRequest, longest: int) -> Iterator[Snapshot]:
        """Yields the snapshots of a request's first `longest` tokens or fewer, the longest first."""
        for start in reversed(range(0, longest + 1, self._block_size)):
            ends = self._ends.get(self._hash_of_full_blocks(request, start))
            if not ends:
                continue
            # Many requests may end within this block, but at only a few places.
            for end in sorted(set(ends.values()), reverse=True):
                if end.length <= longest and (key := self._key(request, end)) in ends:
                    block_ids = self._pool.lookup(self._block_keys(key, end))
                    if len(block_ids) == self.num_blocks(end.length):
                        yield Snapshot(end.length, end.settled, block_ids)

    def stored(self, request: CachedRequest, snapshot: Snapshot, num_tokens: int) -> StoredSnapshot:
        """Returns a snapshot with the names that it has in a KV store."""
        end = SnapshotEnd(snapshot.length, snapshot.settled)
        return StoredSnapshot(
            end=end,
            key=self._key(request, end),
            hash_of_full_blocks=self._hash_of_full_blocks(request, end.length),
            block_ids=snapshot.block_ids,
            num_tokens=num_tokens,
        )

    def _sweep(self) -> None:
        """Forgets the snapshots that have been evicted. That keeps the index in proportion to the pool."""
        swept = (
            (parent, {key: end for key, end in ends.items() if self._pool.lookup(block_keys(key, 1))})
            for parent, ends in self._ends.items()
        )
        self._ends = {parent: ends for parent, ends in swept if ends}
        self._until_sweep = sum(map(len, self._ends.values()))

    def _hash_of_full_blocks(self, request: CachedRequest, length: int) -> bytes:
        return request.prefix_hash(length - length % self._block_size, self._block_size)

    def _key(self, request: CachedRequest, end: SnapshotEnd) -> bytes:
        return end.key(request.prefix_hash(end.length, self._block_size))

    def _block_keys(self, key: bytes, end: SnapshotEnd) -> list[bytes]:
        return block_keys(key, self.num_blocks(end.length))
