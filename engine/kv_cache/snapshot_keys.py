"""The names under which snapshots of a recurrent state are kept, and how one is found in a KV store.

A snapshot may end at any token, and a store can only say whether it has a key. So a saver leaves two empty *marks*:
one for the full blocks before the snapshot's end, and one for that very end. A search asks for the first kind along
the whole prompt, and for the second only inside the blocks that have one. No entry is ever edited, so savers cannot
get in each other's way.
"""

import hashlib
import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

# A search names more than the longest, since another worker may have lost its part of that one.
_MOST_FOUND = 4


def extended_hash(parent: bytes, token_ids: Sequence[int]) -> bytes:
    """Returns the hash of a prefix, given that of its full blocks and the tokens after them."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes()).digest() if token_ids else parent


class SnapshotEnd(NamedTuple):
    """Where a snapshot ends. The tokens between `settled` and `length` are pending in its state."""

    length: int
    settled: int

    def key(self, prefix_hash: bytes) -> bytes:
        """States of the same tokens differ in their bytes unless the same ones are pending."""
        return prefix_hash + b"state at %d" % self.settled


def block_keys(snapshot_key: bytes, num_blocks: int) -> list[bytes]:
    return [snapshot_key + b" block %d" % index for index in range(num_blocks)]


class StoredSnapshot(Struct, array_like=True, kw_only=True):
    """A snapshot on its way to or from a store."""

    end: SnapshotEnd
    key: bytes
    hash_of_full_blocks: bytes
    block_ids: list[int]  # as in `Snapshot`
    num_tokens: int  # that the metrics count for it

    @property
    def marks(self) -> list[bytes]:
        return [self.key, self.hash_of_full_blocks]


class StoreContents(Protocol):
    """What a search asks of a store."""

    def has_blocks(self, hashes: Sequence[bytes]) -> list[bool]:
        """Says which of these full blocks of KV are there. A model without attention lacks none."""

    def has_marks(self, marks: Sequence[bytes]) -> list[bool]: ...

    def has_snapshot(self, key: bytes, ends_inside_block: bool) -> bool:
        """Says whether all of its blocks are there."""


class SnapshotSearch(Struct, array_like=True, kw_only=True):
    """A search for the snapshots that a request could go on from, with all the KV that it lacks before them."""

    start: int  # the position of the first block that the request lacks
    token_ids: list[int]  # from there up to the longest snapshot that it could use
    prefix_hashes: list[bytes]  # of the tokens before `start`, and before each later block
    shortest: int  # that is worth loading
    block_size: int
    max_pending: int

    def run(self, store: StoreContents) -> list[SnapshotEnd]:
        """Returns the longest few, the longest first."""
        return list(itertools.islice(self._whole_snapshots(store), _MOST_FOUND))

    def _whole_snapshots(self, store: StoreContents) -> Iterator[SnapshotEnd]:
        marked = [index for index, is_marked in enumerate(store.has_marks(self.prefix_hashes)) if is_marked]
        if not marked:
            return
        num_stored = [*store.has_blocks(self.prefix_hashes[1 : marked[-1] + 1]), False].index(False)
        for index in reversed([each for each in marked if each <= num_stored]):
            ends = dict(self._ends_in_block(index))
            for key in itertools.compress(ends, store.has_marks(list(ends))):
                if store.has_snapshot(key, ends_inside_block=ends[key].length % self.block_size > 0):
                    yield ends[key]

    def _ends_in_block(self, index: int) -> Iterator[tuple[bytes, SnapshotEnd]]:
        """Yields each end that a snapshot could have after so many more full blocks, with its key."""
        first = index * self.block_size
        token_ids = self.token_ids[first : first + self.block_size - 1]
        for count in reversed(range(len(token_ids) + 1)):
            length = self.start + first + count
            if length < self.shortest:
                return
            prefix_hash = extended_hash(self.prefix_hashes[index], token_ids[:count])
            for pending in range(self.max_pending + 1):
                end = SnapshotEnd(length, length - pending)
                yield end.key(prefix_hash), end
