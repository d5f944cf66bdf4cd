"""The core's half of KV transfer: which blocks to load and save, and what becomes of their requests.

It serves two features. With offloading, every request saves its blocks to a store and loads what it lacks. With
disaggregation, a prefill engine saves a prompt's blocks under a lease, and a decode engine loads them and ends it.
A recurrent state travels in the same two ways, as the snapshots that the prefix cache takes.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from tune.engine.core.loaders import loader_for
from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.core.scheduler import Scheduler
from tune.engine.core.transfer_counters import TransferCounters
from tune.engine.kv_cache.manager import KvCacheManager
from tune.engine.kv_cache.request_blocks import CachedRequest, Snapshot
from tune.engine.protocol import Abort, EngineLoad, NewTokens
from tune.engine.steps import Connector, Transfer, TransferResult


class NoTransfers:
    """Takes the place of `Transfers` when the engine has no KV store."""

    is_busy = False

    def add(self, request: Request) -> None:
        pass

    def abort(self, message: Abort) -> None:
        pass

    def load_missing_blocks(self, request: Request) -> None:
        pass

    def start(self) -> None:
        pass

    def observe(self, batch: ScheduledBatch, outputs: list[NewTokens]) -> list[NewTokens]:
        return outputs

    def collect(self, scheduler: Scheduler, wait: bool) -> list[NewTokens]:
        return []

    def counted_in(self, load: EngineLoad) -> EngineLoad:
        return load


@dataclass
class _Lease:
    """A lease that this core must pass on (as a prefill engine) or end (as a decode engine)."""

    request: Request
    num_transfers: int = 0  # that are still pending
    output: NewTokens | None = None  # a prefill's, held back until its KV is stored
    is_aborted: bool = False


class _PendingTransfer(NamedTuple):
    """A transfer that has not ended, and what waits for it."""

    transfer: Transfer
    request: Request | None
    lease: _Lease | None


class Transfers:
    """Starts loads and saves through a connector, and applies their results.

    A transfer holds its blocks by itself, so its request can be preempted or end at any time. Unless the engine
    `offloads`, only requests with a lease use the store. What a request loads is up to `loaders.py`.
    """

    def __init__(self, connector: Connector, kv_cache: KvCacheManager, offloads: bool) -> None:
        self._connector = connector
        self._kv_cache = kv_cache
        self._block_size = kv_cache.block_size
        self._offloads = offloads
        self._numbers = itertools.count()
        self._unsent: list[Transfer] = []
        self._pending: dict[int, _PendingTransfer] = {}  # by number
        self._leases: dict[str, _Lease] = {}  # by request id
        self._num_held_blocks = 0
        self._counters = TransferCounters(kv_cache.block_size)
        self._loader = loader_for(kv_cache)
        if kv_cache.states:
            kv_cache.states.on_snapshot = self._save_snapshot

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def add(self, request: Request) -> None:
        if request.submitted.lease:
            self._leases[request.submitted.request_id] = _Lease(request)

    def abort(self, message: Abort) -> None:
        if lease := self._leases.pop(message.request_id, None):
            lease.is_aborted = True
            self._close_if_done(lease)
        elif message.lease:
            self._release(message.lease)

    def load_missing_blocks(self, request: Request) -> None:
        """Has a request that was just admitted wait for the blocks that follow its own prefix hit."""
        lease = self._leases.get(request.submitted.request_id)
        if (lease or self._offloads) and (transfer := self._loader.first_transfer(request)):
            request.pending_load = self._queue(transfer, request, lease)
        elif lease:
            self._close_if_done(lease)

    def start(self) -> None:
        """Gives the workers the transfers that have come up."""
        if self._unsent:
            transfers = self._unsent
            self._unsent = []
            self._connector.start(transfers)

    def observe(self, batch: ScheduledBatch, outputs: list[NewTokens]) -> list[NewTokens]:
        """Saves the blocks that a step has filled, and returns the outputs that need not wait for that."""
        may_offload = self._may_offload  # what is left out now goes with a request's next block
        if self._kv_cache.groups.num_paged and (may_offload or self._leases):
            for request, _ in batch:
                if request.finish_reason != "abort" and (may_offload or request.submitted.is_prefill):
                    self._save_new_blocks(request)
        ready = []
        for output in outputs:
            lease = self._leases.get(output.request_id)
            if lease and lease.request.submitted.is_prefill:
                lease.output = output
                ready += self._close_if_done(lease)
            else:
                ready.append(output)
        self.start()
        return ready

    def collect(self, scheduler: Scheduler, wait: bool) -> list[NewTokens]:
        """Takes in the transfers that have ended, and returns the outputs of prefills that are now done.

        A prefill whose KV cannot be stored is aborted.
        """
        outputs = []
        if self._pending:
            for result in self._connector.finished(wait):
                outputs += self._end(result, scheduler)
        self.start()
        return outputs

    def counted_in(self, load: EngineLoad) -> EngineLoad:
        """Returns the scheduler's load with the figures of KV transfer added."""
        return replace(load, transfers=len(self._pending), **self._counters.totals)

    @property
    def _may_offload(self) -> bool:
        """A slow store must not tie up the cache."""
        return self._offloads and self._num_held_blocks < self._kv_cache.pool.num_blocks // 2

    def _end(self, result: TransferResult, scheduler: Scheduler) -> list[NewTokens]:
        transfer, request, lease = self._pending.pop(result.number)
        if request and request.pending_load == result.number:
            if lease and not request.submitted.is_prefill:
                result = self._with_shortfall_as_fault(request, transfer, result)
            following = self._loader.take(request, transfer, result, scheduler.restart)
            request.pending_load = self._queue(following, request, lease) if following else None
        self._counters.add(transfer, result)
        self._kv_cache.pool.release(transfer.all_block_ids)
        self._num_held_blocks -= len(transfer.all_block_ids)
        if not lease:
            return []
        lease.num_transfers -= 1
        submitted = lease.request.submitted
        if submitted.is_prefill and result.fault in ("late", "refused") and not lease.request.finish_reason:
            scheduler.abort(submitted.request_id)
            lease.output = NewTokens(
                request_id=submitted.request_id, token_ids=[], finish_reason="abort", num_cached_tokens=0
            )
        return self._close_if_done(lease)

    def _save_new_blocks(self, request: Request) -> None:
        """The request may have freed its blocks already. They are still there, as nothing was scheduled since."""
        num_full = min(request.num_computed, len(request.tokens)) // self._block_size
        hashes = self._hashes(request, range(request.num_saved_blocks, num_full))
        blocks = self._kv_cache.pool.lookup(hashes)
        chain = self._hashes(request, range(num_full)) if request.finish_reason and self._offloads else []
        if blocks or chain:
            lease = self._lease_to_pass_on(request)
            transfer = Transfer(
                kind="save",
                hashes=hashes[: len(blocks)],
                block_ids=blocks,
                lease=request.submitted.lease if lease else None,
                chain=chain,
            )
            self._queue(transfer, request, lease)
        request.num_saved_blocks = max(request.num_saved_blocks, num_full)

    def _save_snapshot(self, request: CachedRequest, snapshot: Snapshot) -> None:
        """A prefill's last snapshot goes under its lease. The second tier takes none of a request that broke off."""
        assert isinstance(request, Request) and self._kv_cache.states
        has_stopped = request.row is None
        if has_stopped and request.finish_reason not in ("stop", "length"):
            return
        lease = self._lease_to_pass_on(request) if has_stopped else None
        if lease or (self._may_offload and snapshot.length >= self._block_size):
            stored = self._kv_cache.states.snapshots.stored(request, snapshot, self._count_as_saved(request, snapshot))
            transfer = Transfer(kind="save", snapshot=stored, lease=request.submitted.lease if lease else None)
            self._queue(transfer, request, lease)

    def _count_as_saved(self, request: Request, snapshot: Snapshot) -> int:
        """Returns the tokens that a snapshot adds to the metrics. Where there is KV, they count with its blocks."""
        if self._kv_cache.groups.num_paged:
            return 0
        before = max(request.num_saved_blocks, (request.num_cached_tokens or 0) // self._block_size)
        request.num_saved_blocks = max(snapshot.length // self._block_size, before)
        return (request.num_saved_blocks - before) * self._block_size

    def _lease_to_pass_on(self, request: Request) -> _Lease | None:
        return self._leases.get(request.submitted.request_id) if request.submitted.is_prefill else None

    def _release(self, lease_name: str | None) -> None:
        self._queue(Transfer(kind="release", lease=lease_name))

    def _queue(self, transfer: Transfer, request: Request | None = None, lease: _Lease | None = None) -> int:
        """Returns the number that it gives the transfer."""
        transfer.number = next(self._numbers)
        self._kv_cache.pool.acquire(0, transfer.all_block_ids)
        self._num_held_blocks += len(transfer.all_block_ids)
        self._unsent.append(transfer)
        self._pending[transfer.number] = _PendingTransfer(transfer, request, lease)
        if lease:
            lease.num_transfers += 1
        return transfer.number

    def _close_if_done(self, lease: _Lease) -> list[NewTokens]:
        """A prefill passes its lease on with its output. A decode ends it once it has loaded, and so does an abort."""
        submitted = lease.request.submitted
        passes_on = submitted.is_prefill and not lease.is_aborted
        if lease.num_transfers or (passes_on and not lease.output):
            return []
        if not lease.is_aborted:
            del self._leases[submitted.request_id]
        if passes_on and lease.output:
            return [lease.output]
        self._release(submitted.lease)
        return []

    def _with_shortfall_as_fault(self, request: Request, transfer: Transfer, result: TransferResult) -> TransferResult:
        """A short load is normal for offloading, but a prefill engine has promised the whole prompt."""
        why = None if result.fault else self._loader.shortfall(request, transfer, result)
        return replace(result, fault="missing", why=why) if why else result

    def _hashes(self, request: Request, indices: range) -> list[bytes]:
        return [request.block_hash(index, self._block_size) for index in indices]
