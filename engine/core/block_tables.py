"""Which blocks a request holds: finds its prefix, adds blocks as it grows, and frees those that leave a window.

In a request's `block_ids` the cache groups take turns: entry i is group i % groups, for the block i // groups.
"""

import itertools

from tune.engine.core.request import Request
from tune.engine.kv_cache.block_pool import BlockPool
from tune.engine.protocol import EngineInfo, NewRequest

GONE = -1  # in place of a block that has left its window


class BlockTables:
    """`ahead` is how many tokens beyond its window a prompt may have blocks for, if the cache is large enough."""

    def __init__(self, info: EngineInfo, prefix_caching: bool, ahead: int) -> None:
        self.pool, self.block_size = BlockPool(info.num_blocks), info.block_size
        self.hit_blocks_dropped = 0  # from the end of each prefix hit
        self._groups, self._count, self._blocks_ahead = info.groups, info.groups.count, self._blocks_for(ahead)
        self._caches_prefixes = prefix_caching and not info.is_encoder

    def check(self, spec: NewRequest) -> None:
        needed = len(spec.prompt_token_ids) + spec.max_tokens
        if (most := self._groups.longest(self.pool.num_blocks, self.block_size, needed)) < needed:
            raise ValueError(f"a request of {needed} tokens would wait forever for a cache of {most}")

    def capacity(self, request: Request) -> int:
        """Returns the position up to which it has blocks."""
        return len(request.block_ids) // self._count * self.block_size

    def limit(self, request: Request, num_computed: int) -> int:
        """Returns the position up to which it may get blocks now, with sliding groups."""
        groups, size = self._groups, self.block_size
        spare = (self.pool.num_blocks - groups.blocks_for(len(request.tokens), size)) // groups.sliding
        return (self._first_needed(num_computed) + groups.span(size) + min(spare, self._blocks_ahead)) * size

    def admit(self, request: Request) -> int | None:
        """Gives it blocks if all its known tokens fit, so that no prefill is cut short. Returns its cached tokens."""
        hits = self._lookup(request)
        cached, length = len(hits) // self._count * self.block_size, len(request.tokens)
        reach = min(length, self.limit(request, cached)) if self._groups.sliding else length
        held = [block for block in hits if block != GONE]
        later = (self._blocks_for(length) - self._blocks_for(reach)) * self._groups.full
        if (blocks := self.pool.acquire(self._blocks_for(reach) * self._count - len(hits), held, later)) is None:
            return None
        request.block_ids, request.num_gone_blocks = hits + blocks[len(held) :], self._first_needed(cached)
        return cached

    def grow(self, request: Request, length: int) -> bool:
        if (lacking := self._blocks_for(length) * self._count - len(request.block_ids)) <= 0:
            return True
        request.block_ids += (blocks := self.pool.acquire(lacking, []) or [])
        return bool(blocks)

    def settle(self, request: Request, start: int) -> None:
        """Follows a commit of the tokens from `start` on. A block that it frees stays in the prefix cache."""
        full = range(start // self.block_size, request.num_computed // self.block_size)
        for index, group in itertools.product(full, range(self._count)) if full and self._caches_prefixes else ():
            self.pool.publish(request.block_ids[index * self._count + group], self._key(request, index, group))
        while request.num_gone_blocks < self._first_needed(request.num_computed):
            end = (request.num_gone_blocks + 1) * self._count
            self.pool.release(request.block_ids[(own := slice(end - self._groups.sliding, end))])
            request.block_ids[own] = [GONE] * self._groups.sliding
            request.num_gone_blocks += 1

    def release(self, request: Request) -> None:
        self.pool.release([block for block in request.block_ids if block != GONE])
        request.block_ids = []

    def _lookup(self, request: Request) -> list[int]:
        """The longest prefix of which the full groups have all, and the sliding ones the window at its end."""
        groups, found = self._groups, list[list[int]]()
        end = whole_since = 0
        for index in range(request.num_reusable // self.block_size if self._caches_prefixes else 0):
            blocks = self.pool.lookup(self._key(request, index, group) for group in range(self._count))
            if len(blocks) < groups.full:
                break
            found.append(blocks)
            if len(blocks) < self._count:
                whole_since = index + 1
            elif whole_since <= self._first_needed((index + 1) * self.block_size):
                end = index + 1
        end = max(end - self.hit_blocks_dropped, 0)
        gone = self._first_needed(end * self.block_size)
        kept = (blocks[: groups.full] + [GONE] * groups.sliding for blocks in found[:gone])
        return list(itertools.chain(*kept, *found[gone:end]))

    def _first_needed(self, position: int) -> int:
        """Returns the first block in that position's window."""
        return max(position + 1 - self._groups.window, 0) // self.block_size if self._groups.sliding else 0

    def _key(self, request: Request, index: int, group: int) -> bytes:
        block_hash = request.block_hash(index, self.block_size)
        return b"%b%d" % (block_hash, group) if group else block_hash

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
