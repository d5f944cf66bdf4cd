"""Who holds which KV block, and which blocks can be found by their hash."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Reference counts, and one linked list of the blocks that nobody holds.

        taken first ->  | without a hash | least recently used ... most recently used |

    Blocks that were never used join in between the two parts, one at a time. So they cost no memory
    until they are needed, and the cache evicts only when it is full.

    Of two equal blocks, the first is found. With `prefers_latest` the second is, unless the first is held.
    """

    def __init__(self, num_blocks: int, prefers_latest: bool = False) -> None:
        self.num_blocks = num_blocks
        self._prefers_latest = prefers_latest
        self._ref_counts: list[int] = []  # of the blocks ever used
        self._free: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._ref_counts) - len(self._free)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the leading hashes that are cached."""
        hits = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            hits.append(block)
        return hits

    def acquire(self, num_new: int, hits: list[int], spare: int = 0) -> list[int] | None:
        """Holds the hits and some more blocks and returns them in that order, if that leaves `spare` blocks free."""
        if num_new + spare + sum(self._ref_counts[block] == 0 for block in hits) > self.num_free:
            return None
        for block in hits:
            self._free.pop(block, None)
            self._ref_counts[block] += 1
        return hits + [self._take() for _ in range(num_new)]

    def publish(self, block: int, block_hash: bytes) -> None:
        """Lets lookups find a block whose tokens are all computed. It loses any hash that it had."""
        if (first := self._block_of.get(block_hash)) is not None:
            if not self._prefers_latest or self._ref_counts[first]:
                return
            self.unpublish([first])
            self._free.move_to_end(first, last=False)
        if block in self._hash_of:
            self.unpublish([block])
        self._block_of[block_hash] = block
        self._hash_of[block] = block_hash

    def is_any_held(self, blocks: list[int]) -> bool:
        return any(self._ref_counts[block] for block in blocks)

    def unpublish(self, blocks: list[int]) -> None:
        """Hides published blocks from lookups, so that their only holder may write to them."""
        for block in blocks:
            del self._block_of[self._hash_of.pop(block)]

    def forget(self) -> None:
        """Unpublishes every block. Those that are held stay with their holders."""
        self._block_of.clear()
        self._hash_of.clear()

    def release(self, blocks: list[int]) -> None:
        """Drops a hold on a request's blocks. Its last are evicted first, as they are useless without its first."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                self._free[block] = None
                if block not in self._hash_of:
                    self._free.move_to_end(block, last=False)

    def _take(self) -> int:
        block = next(iter(self._free), None)
        if block is None or (block in self._hash_of and len(self._ref_counts) < self.num_blocks):
            self._ref_counts.append(1)
            return len(self._ref_counts) - 1
        del self._free[block]
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]
        self._ref_counts[block] = 1
        return block
