"""The scheduler's view of the KV cache: blocks for requests, whatever kinds of cache the model's layers have."""

import itertools
import sys
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from tune.engine.kv_cache.block_pool import BlockPool
from tune.engine.kv_cache.group_managers import FREED, BlockHashes, BlockTable, manager_of
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.spec import num_blocks_for


class NewBlocks(Struct, array_like=True, gc=False):
    """Entries that the workers must add to a request's block table in one group."""

    group: int
    first_index: int
    block_ids: list[int]


@dataclass(slots=True)
class RequestBlocks:
    """All the blocks that one request holds."""

    tables: list[BlockTable] = field(default_factory=list)  # by group; none while it holds nothing
    capacity: int = 0  # the position up to which every group has blocks
    has_unsent: bool = False  # whether a table has entries that the workers do not know

    @property
    def num_entries(self) -> int:
        return sum(len(table.block_ids) for table in self.tables)

    def take_unsent(self) -> list[NewBlocks]:
        """Returns the entries that the workers do not know yet, and counts them as sent."""
        if not self.has_unsent:
            return []
        self.has_unsent = False
        unsent = []
        for group, table in enumerate(self.tables):
            unsent.append(NewBlocks(group, table.num_sent, table.block_ids[table.num_sent :]))
            table.num_sent = len(table.block_ids)
        return unsent


class CachedRequest(Protocol):
    """What the cache needs to know of a request."""

    tokens: list[int]
    num_computed: int
    blocks: RequestBlocks

    @property
    def num_reusable(self) -> int:
        """How many of its leading tokens may come from the prefix cache."""

    def block_hash(self, index: int, block_size: int) -> bytes: ...


class KvCacheManager:
    """Gives requests blocks from one pool, through a manager for each cache group.

    `lookahead_tokens` is how far beyond its need a request may hold blocks in a group that frees as it goes: enough for
    the steps that can be in flight. `hit_blocks_dropped` blocks are cut from the end of every prefix hit.
    """

    def __init__(
        self,
        groups: CacheGroups,
        *,
        num_blocks: int,
        block_size: int,
        prefix_caching: bool,
        lookahead_tokens: int,
        hit_blocks_dropped: int = 0,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.hit_blocks_dropped = hit_blocks_dropped
        self.groups = groups
        self._prefix_caching = prefix_caching
        self._lookahead_blocks = num_blocks_for(lookahead_tokens, block_size)
        self._managers = [manager_of(kind, self.pool, block_size, group) for group, kind in enumerate(groups.kinds)]
        self._freeing = [(group, each) for group, each in enumerate(self._managers) if each.frees_as_it_goes]
        self._splits_prompts = all(manager.splits_prompts for manager in self._managers)

    def check_fits(self, tokens: int) -> None:
        """Raises ValueError if a request of so many tokens would not fit even the empty cache."""
        if not self.fits_beside(tokens, held_blocks=0):
            most = self.groups.longest(self.pool.num_blocks, self.block_size, tokens)
            raise ValueError(f"a request of {tokens} tokens would wait forever for a cache of {most}")

    def fits_beside(self, tokens: int, held_blocks: int) -> bool:
        """Says whether a request of so many tokens would fit while others hold so many blocks."""
        return held_blocks + self.groups.blocks_for(tokens, self.block_size) <= self.pool.num_blocks

    def smallest_chunk(self, tokens: int) -> int:
        """Returns the fewest of a request's remaining `tokens` that one step can compute."""
        return 1 if self._splits_prompts else tokens

    def growth_limit(self, request: CachedRequest, num_computed: int) -> int:
        """Returns the position up to which a request may get blocks until more of it is computed."""
        if not self._freeing:
            return sys.maxsize
        unneeded = self.pool.num_blocks - self.groups.blocks_for(len(request.tokens), self.block_size)
        spare_blocks = min(unneeded // len(self._freeing), self._lookahead_blocks)
        return min(manager.growth_limit(num_computed, spare_blocks) for _, manager in self._freeing)

    def num_cached(self, request: CachedRequest) -> int:
        """Returns how many of a request's leading tokens the prefix cache has now."""
        if not self._prefix_caching:
            return 0
        return self._longest_hit(self._hashes_of(request), request.num_reusable // self.block_size) * self.block_size

    def admit(self, request: CachedRequest) -> int | None:
        """Gives a request its cached prefix and new blocks, and returns how many tokens were cached.

        Returns None, and changes nothing, unless all its known tokens fit now. With sliding windows, a long prompt
        takes its blocks a few steps at a time, so other requests may still use them up meanwhile.
        """
        hashes = self._hashes_of(request)
        num_cached = self.num_cached(request)
        tables = [manager.table_of_hit(hashes, num_cached // self.block_size) for manager in self._managers]
        length = len(request.tokens)
        reach = min(length, self.growth_limit(request, num_cached))

        needed = 0  # now, and later for the tokens beyond `reach` in the groups that keep all their blocks
        for manager, table in zip(self._managers, tables, strict=True):
            needed += manager.num_missing(table, reach if manager.frees_as_it_goes else length)
        hits = [block for table in tables for block in table.block_ids[table.num_freed :]]
        if self.pool.acquire(0, hits, spare=needed) is None:
            return None
        request.blocks = RequestBlocks(tables)
        self.grow(request, reach)
        return num_cached

    def grow(self, request: CachedRequest, tokens: int) -> bool:
        """Gives a running request blocks for so many tokens in all. Returns False if the pool has too few."""
        blocks = request.blocks
        if tokens <= blocks.capacity:
            return True
        groups = list(zip(self._managers, blocks.tables, strict=True))
        missing = [manager.num_missing(table, tokens) for manager, table in groups]
        if sum(missing) > self.pool.num_free:
            return False
        for table, count in zip(blocks.tables, missing, strict=True):
            table.block_ids += self.pool.acquire(count, []) or []
        blocks.capacity = num_blocks_for(tokens, self.block_size) * self.block_size
        blocks.has_unsent = True
        return True

    def commit(self, request: CachedRequest, start: int) -> None:
        """Follows the computation of a request's tokens from `start` on: publishes full blocks, and frees old ones."""
        first = start // self.block_size
        end = request.num_computed // self.block_size
        if first < end and self._prefix_caching:
            hashes = self._hashes_of(request)
            for manager, table in zip(self._managers, request.blocks.tables, strict=True):
                manager.publish(table, hashes, range(first, end))
        for group, manager in self._freeing:
            manager.free_unneeded(request.blocks.tables[group], request.num_computed)

    def roll_back(self, request: CachedRequest) -> None:
        """Forgets what was computed beyond `request.num_computed`, such as rejected drafts."""
        for manager, table in zip(self._managers, request.blocks.tables, strict=True):
            manager.roll_back(table, request.num_computed)

    def free(self, request: CachedRequest) -> None:
        """Gives back all of a request's blocks, in order of position, so that its end is evicted first."""
        by_position = itertools.zip_longest(*(table.block_ids for table in request.blocks.tables), fillvalue=FREED)
        self.pool.release([block for blocks in by_position for block in blocks if block != FREED])
        request.blocks = RequestBlocks()

    def _longest_hit(self, hashes: BlockHashes, most_blocks: int) -> int:
        """Returns the longest prefix that all groups have. When one shortens it, the others must look again."""
        length = most_blocks
        num_agreeing = 0
        for manager in itertools.cycle(self._managers):
            found = manager.longest_hit(hashes, length)
            num_agreeing = num_agreeing + 1 if found == length else 1
            length = found
            if num_agreeing == len(self._managers):
                break
        return max(length - self.hit_blocks_dropped, 0)

    def _hashes_of(self, request: CachedRequest) -> BlockHashes:
        return lambda index: request.block_hash(index, self.block_size)
