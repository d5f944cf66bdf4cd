"""The core's half of KV transfer: which blocks to load and save, and what becomes of their requests.

It serves two features. With offloading, every request saves its blocks to a store and loads what it lacks. With
disaggregation, a prefill engine saves a prompt's blocks under a lease, and a decode engine loads them and ends it.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.kv_cache.manager import KvCacheManager
from tune.engine.protocol import Abort, Connector, EngineLoad, NewTokens, Transfer, TransferFault, TransferResult

_log = logging.getLogger("tune")
_QUIET_TRANSFERS = 100  # after so many without a kind of fault, that fault is logged again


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

    def collect(self, abort: Callable[[str], None], wait: bool) -> list[NewTokens]:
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

    A transfer holds its blocks by itself, so its request can be preempted or end at any time. Nobody asks the store
    what it has: a load names all that a request lacks, and the workers fill in what they find. Unless the engine
    `offloads`, only requests with a lease use the store. An engine with a connector has one cache group.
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
        self._counters = Counter[str]()  # by their names in EngineLoad
        self._logged_until = Counter[TransferFault]()  # the transfer number from which each fault is logged again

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
        wanted = range(request.num_computed // self._block_size, request.num_reusable // self._block_size)
        if (lease or self._offloads) and len(wanted) > self._kv_cache.hit_blocks_dropped:
            (table,) = request.blocks.tables
            transfer = Transfer(
                number=next(self._numbers),
                kind="load",
                hashes=self._hashes(request, wanted),
                block_ids=table.block_ids[wanted.start : wanted.stop],
            )
            self._queue(transfer, request, lease)
            request.pending_load = transfer.number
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
        # A slow store must not tie up the cache. What is left out now goes with a request's next block.
        may_offload = self._offloads and self._num_held_blocks < self._kv_cache.pool.num_blocks // 2
        if may_offload or self._leases:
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

    def collect(self, abort: Callable[[str], None], wait: bool) -> list[NewTokens]:
        """Takes in the transfers that have ended, and returns the outputs of prefills that are now done.

        `abort` ends a prefill whose KV cannot be stored.
        """
        outputs = []
        if self._pending:
            for result in self._connector.finished(wait):
                outputs += self._end(result, abort)
        self.start()
        return outputs

    def counted_in(self, load: EngineLoad) -> EngineLoad:
        """Returns the scheduler's load with the figures of KV transfer added."""
        return replace(load, transfers=len(self._pending), **self._counters)

    def _end(self, result: TransferResult, abort: Callable[[str], None]) -> list[NewTokens]:
        transfer, request, lease = self._pending.pop(result.number)
        if transfer.kind == "load" and lease and not lease.request.submitted.is_prefill:
            result = self._with_missing_blocks_as_fault(result, lease.request)
        self._count(transfer, result)
        if request and request.pending_load == result.number:
            self._take_loaded_blocks(request, result.blocks)
        self._kv_cache.pool.release(transfer.block_ids)
        self._num_held_blocks -= len(transfer.block_ids)
        if not lease:
            return []
        lease.num_transfers -= 1
        submitted = lease.request.submitted
        if submitted.is_prefill and result.fault in ("late", "refused") and not lease.request.finish_reason:
            abort(submitted.request_id)
            lease.output = NewTokens(
                request_id=submitted.request_id, token_ids=[], finish_reason="abort", num_cached_tokens=0
            )
        return self._close_if_done(lease)

    def _take_loaded_blocks(self, request: Request, num_blocks: int) -> None:
        """Ends a request's wait. The blocks that were loaded count as a longer prefix hit."""
        own_hit = request.num_computed
        request.pending_load = None
        request.num_computed += max(num_blocks - self._kv_cache.hit_blocks_dropped, 0) * self._block_size
        request.num_scheduled = request.num_computed
        self._kv_cache.commit(request, own_hit)
        if request.num_cached_tokens == own_hit and len(request.tokens) == len(request.submitted.prompt_token_ids):
            request.num_cached_tokens = request.num_computed

    def _save_new_blocks(self, request: Request) -> None:
        """The request may have freed its blocks already. They are still there, as nothing was scheduled since."""
        num_full = min(request.num_computed, len(request.tokens)) // self._block_size
        hashes = self._hashes(request, range(request.num_saved_blocks, num_full))
        blocks = self._kv_cache.pool.lookup(hashes)
        chain = self._hashes(request, range(num_full)) if request.finish_reason and self._offloads else []
        if blocks or chain:
            lease = self._leases.get(request.submitted.request_id) if request.submitted.is_prefill else None
            transfer = Transfer(
                number=next(self._numbers),
                kind="save",
                hashes=hashes[: len(blocks)],
                block_ids=blocks,
                lease=request.submitted.lease if lease else None,
                chain=chain,
            )
            self._queue(transfer, request, lease)
        request.num_saved_blocks = max(request.num_saved_blocks, num_full)

    def _release(self, lease_name: str | None) -> None:
        self._queue(Transfer(number=next(self._numbers), kind="release", lease=lease_name))

    def _queue(self, transfer: Transfer, request: Request | None = None, lease: _Lease | None = None) -> None:
        self._kv_cache.pool.acquire(0, transfer.block_ids)
        self._num_held_blocks += len(transfer.block_ids)
        self._unsent.append(transfer)
        self._pending[transfer.number] = _PendingTransfer(transfer, request, lease)
        if lease:
            lease.num_transfers += 1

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

    def _with_missing_blocks_as_fault(self, result: TransferResult, request: Request) -> TransferResult:
        """A short load is normal for offloading, but a prefill engine has promised the whole prompt."""
        prompt_blocks = (len(request.submitted.prompt_token_ids) - 1) // self._block_size
        promised = prompt_blocks - request.num_computed // self._block_size
        if result.fault or result.blocks >= promised or request.pending_load != result.number:
            return result
        why = f"{result.blocks} of a prompt's {promised} blocks were in the store"
        return replace(result, fault="missing", why=why)

    def _count(self, transfer: Transfer, result: TransferResult) -> None:
        """Adds a transfer to the counters. A fault that lasts gets one line in the log.

        One success does not end a fault: a full store still loads, and a slow one still answers small calls.
        """
        if result.blocks:
            name = "loaded_tokens" if transfer.kind == "load" else "saved_tokens"
            self._counters[name] += result.blocks * self._block_size
        if fault := result.fault:
            self._counters[fault] += 1
            if result.number >= self._logged_until[fault]:
                outcome = "its lease is left to expire" if transfer.kind == "release" else "its tokens are recomputed"
                _log.warning("A KV %s failed, so %s: %s", transfer.kind, outcome, result.why)
            self._logged_until[fault] = max(self._logged_until[fault], result.number + 1 + _QUIET_TRANSFERS)

    def _hashes(self, request: Request, indices: range) -> list[bytes]:
        return [request.block_hash(index, self._block_size) for index in indices]
