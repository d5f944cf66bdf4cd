"""Runs a worker's transfers on threads, and ends each in time whatever the store does."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tune.engine.kv_transfer.blocks import Blocks
from tune.engine.kv_transfer.store import Store
from tune.engine.protocol import Transfer, TransferFault, TransferResult
from tune.kernels.device import Device

_BATCH_BYTES = 4 << 20
_THREADS = 2  # for loads, and as many for the rest
_IDLE_S = 10.0  # after which a thread ends
_WATCH_S, _PROBE_S, _MOMENT_S = 0.05, 1.0, 0.002


class _Over(Exception):
    """The transfer has been given up, so its blocks may be someone else's."""


@dataclass(eq=False)
class _Job:
    transfer: Transfer
    deadline: float
    aside: Callable[[], AbstractContextManager[Any]]
    blocks: int = 0
    has_begun: bool = False
    over: threading.Event = field(default_factory=threading.Event)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def in_the_cache(self) -> Iterator[None]:
        with self.lock:
            if self.over.is_set():
                raise _Over
            with self.aside():
                yield


class _Lane:
    """A queue with threads that come and go. One that hangs in a job stops counting once that is given up."""

    def __init__(self) -> None:
        self._jobs, self._free_places = queue.SimpleQueue[tuple[_Job, Callable[[_Job], bool]]](), _THREADS
        self._lock = threading.Lock()

    def add(self, job: _Job, run: Callable[[_Job], bool]) -> None:
        """`run` returns False if the job was given up meanwhile."""
        self._jobs.put((job, run))
        self._staff()

    def replace_a_thread(self) -> None:
        with self._lock:
            self._free_places += 1
        self._staff()

    def _staff(self) -> None:
        with self._lock:
            if self._free_places and not self._jobs.empty():
                self._free_places -= 1
                threading.Thread(target=self._work, name="transfer", daemon=True).start()

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                job, run = self._jobs.get(timeout=_IDLE_S)
                if not run(job):
                    return
        self.replace_a_thread()


class KvConnectorWorker:
    """Once the store has let a call hang, transfers fail at once until it answers again."""

    def __init__(self, blocks: Blocks, store: Store, device: Device, timeout_s: float) -> None:
        self.ended = queue.SimpleQueue[TransferResult]()
        self._blocks, self._store, self._device, self._timeout_s = blocks, store, device, timeout_s
        self._batch = max(_BATCH_BYTES // blocks.block_bytes, 1)
        self._loads, self._others = _Lane(), _Lane()
        self._open, self._lock = dict[_Job, None](), threading.Lock()  # in order of deadline
        self._is_watched, self._is_hung, self._answered_at = False, False, 0.0

    def start(self, transfers: list[Transfer]) -> None:
        aside = self._device.aside()
        for transfer in transfers:
            if self._is_hung:
                self.ended.put(TransferResult(transfer.number, 0, "late", "the store does not answer"))
                continue
            with self._lock:
                self._open[job := _Job(transfer, time.monotonic() + self._timeout_s, aside)] = None
                if not self._is_watched:
                    self._is_watched = True
                    threading.Thread(target=self._watch, name="deadlines", daemon=True).start()
            self._lane_of(job).add(job, self._run)

    def finished(self, wait: bool) -> list[TransferResult]:
        with contextlib.suppress(queue.Empty):
            return [self.ended.get(wait, _MOMENT_S), *(self.ended.get() for _ in range(self.ended.qsize()))]
        return []

    def check(self) -> str | None:
        """Says what is wrong with the store, if anything."""
        problems = queue.SimpleQueue[str | None]()
        threading.Thread(target=lambda: problems.put(self._problem()), daemon=True).start()
        with contextlib.suppress(queue.Empty):
            return problems.get(timeout=self._timeout_s)
        return "it does not answer"

    def _problem(self) -> str | None:
        try:
            self._store.usage()
        except (OSError, TypeError, ValueError) as error:  # the last two for an option in the URL
            return str(error)
        return None

    def _lane_of(self, job: _Job) -> _Lane:
        return self._loads if job.transfer.kind == "load" else self._others

    def _run(self, job: _Job) -> bool:
        with job.lock:
            if job.over.is_set():
                return True
            job.has_begun = True
        try:
            fault, why = getattr(self, f"_{job.transfer.kind}")(job) or (None, "")
        except _Over:
            return False
        except TimeoutError as error:
            fault, why = "late", f"the store does not answer: {error}"
        except Exception as error:  # whatever it is, recomputing is the way on
            fault, why = "refused", f"the store reports: {error}"
        return self._end(job, fault, why)

    def _end(self, job: _Job, fault: TransferFault | None, why: str) -> bool:
        with job.lock:
            if job.over.is_set():
                return False
            job.over.set()
        with self._lock:
            del self._open[job]
        self.ended.put(TransferResult(job.transfer.number, job.blocks, fault, why))
        return True

    def _load(self, job: _Job) -> tuple[TransferFault, str] | None:
        for hashes, block_ids in self._batches(job):
            keys = [key for block_hash in hashes for key in self._blocks.keys(block_hash)]
            data, whole, corrupt = self._blocks.unpack(hashes, dict(zip(keys, self._store.get(keys), strict=True)))
            if whole:
                with job.in_the_cache():
                    self._blocks.write(block_ids[:whole], data)
                    job.blocks += whole
            if corrupt:
                with contextlib.suppress(OSError):
                    self._store.delete(corrupt)  # or they would never be written again
                return "corrupt", f"the entry {corrupt[0]} is truncated or corrupt"
            if whole < len(hashes):
                break
        return None

    def _save(self, job: _Job) -> None:
        transfer = job.transfer
        keys = [self._blocks.keys(block_hash) for block_hash in transfer.hashes]
        is_there = iter(self._store.hold([key for own in keys for key in own], transfer.lease))
        lacking = {index for index, own in enumerate(keys) if sum(next(is_there) for _ in own) < len(own)}
        for hashes, block_ids in self._batches(job, lacking):
            with job.in_the_cache():
                data = self._blocks.read(block_ids)
            self._store.put(self._blocks.pack(hashes, data))
            job.blocks += len(hashes)
        if transfer.chain:
            self._wait_for_saves_before(job)
            self._store.hold(
                [key for block_hash in transfer.chain[::-1] for key in self._blocks.keys(block_hash)], None
            )

    def _wait_for_saves_before(self, job: _Job) -> None:
        with self._lock:
            earlier = [each for each in self._open if each.transfer.number < job.transfer.number]
        for each in earlier:
            if each.transfer.kind == "save":
                each.over.wait()

    def _release(self, job: _Job) -> None:
        self._store.release(job.transfer.lease or "")

    def _batches(self, job: _Job, only: set[int] | None = None) -> Iterator[tuple[list[bytes], list[int]]]:
        indices = list(range(len(job.transfer.hashes))) if only is None else sorted(only)
        for first in range(0, len(indices), self._batch):
            own = indices[first : first + self._batch]
            yield [job.transfer.hashes[index] for index in own], [job.transfer.block_ids[index] for index in own]
            self._answered_at = time.monotonic()

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_S)
            with self._lock:
                if not self._open:
                    self._is_watched = False
                    return
                overdue = [job for job in self._open if self._is_hung or job.deadline - _WATCH_S < time.monotonic()]
            for job in overdue:
                if self._end(job, "late", "it took longer than kv_store.timeout") and job.has_begun:
                    self._lane_of(job).replace_a_thread()
                    if not self._is_hung and self._answered_at < job.deadline - self._timeout_s:
                        self._is_hung = True
                        threading.Thread(target=self._probe, name="probe", daemon=True).start()

    def _probe(self) -> None:
        while self._problem():
            time.sleep(_PROBE_S)
        self._is_hung = False
