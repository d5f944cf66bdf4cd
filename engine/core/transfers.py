"""The scheduler's half of KV transfer: which blocks to load and save, and what becomes of their requests."""

import itertools
import logging
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from tune.engine.core.request import Request
from tune.engine.core.scheduler import Plan, Scheduler
from tune.engine.protocol import Abort, Connector, EngineLoad, NewTokens, Transfer, TransferFault, TransferResult

_log = logging.getLogger("tune")
_QUIET_TRANSFERS = 100  # without a fault, after which it is news again


class NoTransfers:
    is_busy = False

    def attach(self, scheduler: Scheduler) -> None:
        pass

    def add(self, request: Request) -> None:
        pass

    def abort(self, order: Abort) -> None:
        pass

    def start(self) -> None:
        pass

    def observe(self, plan: Plan, outputs: list[NewTokens]) -> list[NewTokens]:
        return outputs

    def collect(self, wait: bool) -> list[NewTokens]:
        return []

    def counted_in(self, load: EngineLoad) -> EngineLoad:
        return load


@dataclass
class _Handover:
    """A request whose lease this core has to pass on or to end."""

    request: Request
    transfers: int = 0
    output: NewTokens | None = None  # a prefill's, held back until its KV is stored
    is_aborted: bool = False


class _Pending(NamedTuple):
    transfer: Transfer
    request: Request | None
    handover: _Handover | None


class Transfers:
    """A transfer holds its blocks by itself, so its request can be preempted or end at any time.

    The answer to how much exists elsewhere comes with the KV: a load asks for all that a request lacks, and the
    workers fill in what they find. Unless it `offloads`, only requests with a lease use the store.
    """

    def __init__(self, connector: Connector, offloads: bool) -> None:
        self._connector, self._offloads = connector, offloads
        self._numbers, self._unsent, self._pending = itertools.count(), list[Transfer](), dict[int, _Pending]()
        self._handovers: dict[str, _Handover] = {}
        self._counts, self._num_held_blocks = Counter[str](), 0
        self._news_from = Counter[TransferFault]()  # a transfer's number

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def attach(self, scheduler: Scheduler) -> None:
        self._scheduler, self._size, scheduler.on_admit = scheduler, scheduler.block_size, self._load

    def add(self, request: Request) -> None:
        if request.spec.lease:
            self._handovers[request.spec.request_id] = _Handover(request)

    def abort(self, order: Abort) -> None:
        if handover := self._handovers.pop(order.request_id, None):
            handover.is_aborted = True
            self._settle(handover)
        elif order.lease:
            self._begin(Transfer(next(self._numbers), "release", lease=order.lease))

    def start(self) -> None:
        """Gives the workers the transfers that have come up."""
        if self._unsent:
            transfers, self._unsent = self._unsent, []
            self._connector.start(transfers)

    def observe(self, plan: Plan, outputs: list[NewTokens]) -> list[NewTokens]:
        """Saves what a step has completed, and returns the outputs that need not wait for that."""
        # A slow store must not tie up the cache. What is left out now goes with a request's next block.
        may_offload = self._offloads and self._num_held_blocks < self._scheduler.pool.num_blocks // 2
        for request, _ in plan if may_offload or self._handovers else ():
            if request.finish_reason != "abort" and (may_offload or request.spec.is_prefill):
                self._save(request)
        passing = []
        for new in outputs:
            if (handover := self._handovers.get(new.request_id)) and handover.request.spec.is_prefill:
                handover.output = new
                passing += self._settle(handover)
            else:
                passing.append(new)
        self.start()
        return passing

    def collect(self, wait: bool) -> list[NewTokens]:
        """Takes in the transfers that have ended, and returns the outputs of prefills that are now done."""
        outputs = []
        for moved in self._connector.finished(wait) if self._pending else ():
            transfer, request, handover = self._pending.pop(moved.number)
            if transfer.kind == "load" and handover and not handover.request.spec.is_prefill:
                moved = self._checked(moved, handover.request)
            self._count(transfer, moved)
            if request and request.loading == moved.number:
                self._scheduler.take_late_hit(request, moved.blocks)
            self._scheduler.pool.release(transfer.block_ids)
            self._num_held_blocks -= len(transfer.block_ids)
            if handover:
                handover.transfers, request = handover.transfers - 1, handover.request
                if request.spec.is_prefill and moved.fault in ("late", "refused") and not request.finish_reason:
                    self._scheduler.abort(request.spec.request_id)  # its KV would not arrive
                    handover.output = NewTokens(request.spec.request_id, [], "abort", 0)
                outputs += self._settle(handover)
        self.start()
        return outputs

    def counted_in(self, load: EngineLoad) -> EngineLoad:
        return replace(load, transfers=len(self._pending), **self._counts)

    def _load(self, request: Request) -> None:
        handover = self._handovers.get(request.spec.request_id)
        wanted = range(request.num_computed // self._size, request.num_reusable // self._size)
        if (handover or self._offloads) and len(wanted) > self._scheduler.tables.hit_blocks_dropped:
            hashes = [request.block_hash(index, self._size) for index in wanted]
            blocks = request.block_ids[wanted.start : wanted.stop]
            request.loading = self._begin(Transfer(next(self._numbers), "load", hashes, blocks), request, handover)
        elif handover:
            self._settle(handover)

    def _save(self, request: Request) -> None:
        """The request may have let go of its blocks, but nothing has been scheduled since."""
        new = range(request.num_saved_blocks, min(request.num_computed, len(request.tokens)) // self._size)
        hashes = [request.block_hash(index, self._size) for index in new]
        blocks = self._scheduler.pool.lookup(hashes)
        is_last = bool(request.finish_reason and self._offloads)
        chain = [request.block_hash(index, self._size) for index in range(new.stop * is_last)]
        if blocks or chain:
            handover = self._handovers.get(request.spec.request_id) if request.spec.is_prefill else None
            lease = request.spec.lease if handover else None
            transfer = Transfer(next(self._numbers), "save", hashes[: len(blocks)], blocks, lease, chain)
            self._begin(transfer, request, handover)
        request.num_saved_blocks = max(new.start, new.stop)

    def _begin(self, transfer: Transfer, request: Request | None = None, handover: _Handover | None = None) -> int:
        self._scheduler.pool.acquire(0, transfer.block_ids)
        self._num_held_blocks += len(transfer.block_ids)
        self._unsent.append(transfer)
        self._pending[transfer.number] = _Pending(transfer, request, handover)
        if handover:
            handover.transfers += 1
        return transfer.number

    def _settle(self, handover: _Handover) -> list[NewTokens]:
        """A prefill passes its lease on with its output. A decode ends it once it has loaded, and so does an abort."""
        spec = handover.request.spec
        passes_on = spec.is_prefill and not handover.is_aborted
        if handover.transfers or (passes_on and not handover.output):
            return []
        if not handover.is_aborted:
            del self._handovers[spec.request_id]
        if passes_on and handover.output:
            return [handover.output]
        self._begin(Transfer(next(self._numbers), "release", lease=spec.lease))
        return []

    def _checked(self, moved: TransferResult, request: Request) -> TransferResult:
        """What a prefill engine was asked for has to be there."""
        promised = (len(request.spec.prompt_token_ids) - 1) // self._size - request.num_computed // self._size
        if moved.fault or moved.blocks >= promised or request.loading != moved.number:
            return moved
        return replace(moved, fault="missing", why=f"{moved.blocks} of a prompt's {promised} blocks were in the store")

    def _count(self, transfer: Transfer, moved: TransferResult) -> None:
        """A fault that lasts gets one line in the log.

        One success does not end it: a full store still loads, and a slow one still answers small calls.
        """
        if moved.blocks:
            self._counts["loaded_tokens" if transfer.kind == "load" else "saved_tokens"] += moved.blocks * self._size
        if moved.fault:
            self._counts[moved.fault] += 1
            if moved.number >= self._news_from[moved.fault]:
                outcome = "its lease is left to expire" if transfer.kind == "release" else "its tokens are recomputed"
                _log.warning("A KV %s failed, so %s: %s", transfer.kind, outcome, moved.why)
            self._news_from[moved.fault] = max(self._news_from[moved.fault], moved.number + 1 + _QUIET_TRANSFERS)
