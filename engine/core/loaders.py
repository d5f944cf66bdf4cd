"""What a request loads from a KV store, and how that lengthens its prefix hit.

A loader only makes transfers and reads their results. `Transfers` runs them, and has the request wait meanwhile.
"""

from collections.abc import Callable
from typing import Protocol

from tune.engine.core.request import Request
from tune.engine.kv_cache.manager import KvCacheManager
from tune.engine.kv_cache.recurrent_states import RecurrentStates
from tune.engine.kv_cache.request_blocks import Snapshot
from tune.engine.kv_cache.snapshot_keys import SnapshotEnd, SnapshotSearch
from tune.engine.steps import Transfer, TransferResult

Restart = Callable[[Request], None]  # sends a running request back to wait for admission


class Loader(Protocol):
    """Gets a request what follows its own prefix hit, in one transfer or several in turn."""

    def first_transfer(self, request: Request) -> Transfer | None:
        """Returns None if the store could give a request that was just admitted nothing of use."""

    def shortfall(self, request: Request, transfer: Transfer, result: TransferResult) -> str | None:
        """Says what a result lacks of all that a prefill engine hands over."""

    def take(self, request: Request, transfer: Transfer, result: TransferResult, restart: Restart) -> Transfer | None:
        """Applies a result to the request that waits for it. Returns its next transfer, if it needs another."""


def loader_for(kv_cache: KvCacheManager) -> Loader:
    return SnapshotLoader(kv_cache, kv_cache.states) if kv_cache.states else BlockLoader(kv_cache)


class BlockLoader:
    """The loader for keys and values. Any leading blocks are of use, so it names all and takes what has come."""

    def __init__(self, kv_cache: KvCacheManager) -> None:
        self._kv_cache = kv_cache
        self._block_size = kv_cache.block_size

    def first_transfer(self, request: Request) -> Transfer | None:
        wanted = range(request.num_computed // self._block_size, request.num_reusable // self._block_size)
        if len(wanted) <= self._kv_cache.hit_blocks_dropped:
            return None
        return _load_of_blocks(request, wanted, self._block_size)

    def shortfall(self, request: Request, transfer: Transfer, result: TransferResult) -> str | None:
        promised = (request.submitted.handover_len(self._block_size) - request.num_computed) // self._block_size
        if result.blocks >= promised:
            return None
        return f"{result.blocks} of a prompt's {promised} blocks were in the store"

    def take(self, request: Request, transfer: Transfer, result: TransferResult, restart: Restart) -> None:
        own_hit = request.num_computed
        num_blocks = max(result.blocks - self._kv_cache.hit_blocks_dropped, 0)
        request.correct_hit(own_hit + num_blocks * self._block_size)
        self._kv_cache.commit(request, own_hit)


class SnapshotLoader:
    """The loader for a model with recurrent layers, whose KV is of no use without a snapshot of the state after it.

    It first finds a snapshot that all workers have. It then loads that and its KV, of which it takes all or nothing.
    """

    def __init__(self, kv_cache: KvCacheManager, states: RecurrentStates) -> None:
        self._kv_cache = kv_cache
        self._states = states
        self._block_size = kv_cache.block_size

    def first_transfer(self, request: Request) -> Transfer | None:
        size = self._block_size
        shortest = request.num_computed + size  # a state is large, and a few tokens are quicker to compute
        longest = request.num_reusable
        if longest < shortest:
            return None
        assert self._kv_cache.groups.state
        start = request.num_computed // size * size
        search = SnapshotSearch(
            start=start,
            token_ids=request.tokens[start:longest],
            prefix_hashes=[request.prefix_hash(length, size) for length in range(start, longest + 1, size)],
            shortest=shortest,
            block_size=size,
            max_pending=self._kv_cache.groups.state.max_pending,
        )
        return Transfer(kind="find", search=search)

    def shortfall(self, request: Request, transfer: Transfer, result: TransferResult) -> str | None:
        promised = request.submitted.handover_len(self._block_size)
        if promised < request.num_computed + self._block_size:
            return None
        if any(end.length >= promised for end in result.snapshots):
            return None
        if transfer.snapshot and transfer.snapshot.end.length < promised:
            return None  # the search has reported it
        return f"the state after a prompt's {promised} tokens, or some of its KV, was not in the store"

    def take(self, request: Request, transfer: Transfer, result: TransferResult, restart: Restart) -> Transfer | None:
        if transfer.kind == "find":
            return self._load_of(request, max(result.snapshots)) if result.snapshots else None
        if result.snapshots:
            (end,) = result.snapshots
            own_hit = request.num_computed
            request.correct_hit(end.length)
            self._kv_cache.publish(request, own_hit)
            self._states.go_on_from_load(request, end)
        elif self._states.has_lost_its_hit(request):
            request.correct_hit(0)
            restart(request)
        return None

    def _load_of(self, request: Request, end: SnapshotEnd) -> Transfer:
        """The load goes straight into the request's own blocks, so it needs no room beside them."""
        size = self._block_size
        lacking = range(request.num_computed // size, end.length // size)
        transfer = _load_of_blocks(request, lacking if self._kv_cache.groups.num_paged else range(0), size)
        destination = Snapshot(end.length, end.settled, self._states.own_blocks(request, end.length))
        transfer.snapshot = self._states.snapshots.stored(request, destination, end.length - request.num_computed)
        self._kv_cache.void(request)
        return transfer


def _load_of_blocks(request: Request, indices: range, block_size: int) -> Transfer:
    """With a KV connector no window is freed, so all keys and values are in the first cache group."""
    return Transfer(
        kind="load",
        hashes=[request.block_hash(index, block_size) for index in indices],
        block_ids=request.blocks.tables[0].block_ids[indices.start : indices.stop],
    )
