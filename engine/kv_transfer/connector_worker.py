"""The worker's half of the KV connector. It runs transfers on threads, and ends each by its deadline."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tune.engine.kv_cache.snapshot_keys import SnapshotEnd
from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.blocks import BlockRun, Blocks
from tune.engine.kv_transfer.interface import Store
from tune.engine.kv_transfer.snapshots import SnapshotEntries, SnapshotsInStore
from tune.engine.steps import Transfer, TransferFault, TransferResult
from tune.kernels.device import Device

_BATCH_BYTES = 4 << 20  # in one call to the store, unless a single block is larger
_THREADS = 2  # each for loads, for saves of snapshots and for the rest, so that none waits behind another kind
_IDLE_S = 10.0  # a thread ends after this long without work
_DEADLINE_CHECK_S = 0.05
_PROBE_S = 1.0  # between attempts to reach a store that has hung
_RESULT_WAIT_S = 0.002  # short, since the step loop cannot take new requests meanwhile


class _Abandoned(Exception):
    """The transfer has been given up, so its blocks may belong to another request by now."""


class _Corrupt(Exception):
    """An entry has failed its check. The message is its key."""


class _Fault(NamedTuple):
    """Why a transfer failed."""

    cause: TransferFault
    message: str


@dataclass(eq=False, kw_only=True)
class _TransferTask:
    """A transfer from its start until its result is reported."""

    transfer: Transfer
    deadline: float
    copy_stream: Callable[[], AbstractContextManager[Any]]  # on a GPU, copies inside it overlap with the steps
    moved_blocks: int = 0
    snapshots: list[SnapshotEnd] = field(default_factory=list)  # as in TransferResult
    has_begun: bool = False
    ended: threading.Event = field(default_factory=threading.Event)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def cache_access(self) -> Iterator[None]:
        """The cache is touched only inside this. Ending takes the same lock, so an ended task never writes later."""
        with self.lock:
            if self.ended.is_set():
                raise _Abandoned
            with self.copy_stream():
                yield


class _TransferThreads:
    """A thread pool that can replace a thread which hangs in a task. Threads start on demand and end when idle."""

    def __init__(self) -> None:
        self._queue = queue.SimpleQueue[tuple[_TransferTask, Callable[[_TransferTask], bool]]]()
        self._vacancies = _THREADS
        self._lock = threading.Lock()

    def submit(self, task: _TransferTask, run: Callable[[_TransferTask], bool]) -> None:
        """`run` returns False if the task was given up while it ran. Its thread has then been replaced, and ends."""
        self._queue.put((task, run))
        self._start_thread_if_needed()

    def replace_thread(self) -> None:
        with self._lock:
            self._vacancies += 1
        self._start_thread_if_needed()

    def _start_thread_if_needed(self) -> None:
        with self._lock:
            if self._vacancies and not self._queue.empty():
                self._vacancies -= 1
                threading.Thread(target=self._work, name="transfer", daemon=True).start()

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                task, run = self._queue.get(timeout=_IDLE_S)
                was_in_time = run(task)
                if not was_in_time:
                    return
        self.replace_thread()  # a task may have come just as this one gave up waiting


class KvConnectorWorker:
    """The worker's half of the KV connector: it loads blocks from a store and saves them there, beside the steps.

    Every transfer gets exactly one result, by its deadline at the latest. Once the store has let a call hang,
    transfers fail at once until it answers again. Snapshots are large and come in bursts, so the time for saving one
    begins only with its turn.
    """

    def __init__(
        self, blocks: Blocks, snapshots: SnapshotEntries | None, store: Store, device: Device, timeout_s: float
    ) -> None:
        self.ended = queue.SimpleQueue[TransferResult]()
        self._blocks = blocks
        self._snapshots = snapshots
        self._store = store
        self._device = device
        self._timeout_s = timeout_s
        self._load_threads = _TransferThreads()
        self._save_threads = _TransferThreads()
        self._snapshot_threads = _TransferThreads()
        self._lock = threading.Lock()
        self._pending: dict[_TransferTask, None] = {}  # an ordered set
        self._has_watchdog = False
        self._store_hangs = False
        self._last_progress_at = 0.0

    def start(self, transfers: list[Transfer]) -> None:
        copy_stream = self._device.aside()
        for transfer in transfers:
            if self._store_hangs:
                self.ended.put(TransferResult(transfer.number, 0, "late", "the store does not answer"))
                continue
            with self._lock:
                waits_its_turn = transfer.kind == "save" and transfer.snapshot
                deadline = math.inf if waits_its_turn else time.monotonic() + self._timeout_s
                task = _TransferTask(transfer=transfer, deadline=deadline, copy_stream=copy_stream)
                self._pending[task] = None
                if not self._has_watchdog:
                    self._has_watchdog = True
                    threading.Thread(target=self._enforce_deadlines, name="deadlines", daemon=True).start()
            self._threads_of(task).submit(task, self._run)

    def finished(self, wait: bool) -> list[TransferResult]:
        """Returns the results so far. With `wait`, it waits a moment for the first."""
        try:
            first = self.ended.get(wait, _RESULT_WAIT_S)
        except queue.Empty:
            return []
        return [first, *(self.ended.get() for _ in range(self.ended.qsize()))]

    def check(self) -> str | None:
        """Returns what is wrong with the store, if anything."""
        problems = queue.SimpleQueue[str | None]()
        threading.Thread(target=lambda: problems.put(self._store_problem()), daemon=True).start()
        try:
            return problems.get(timeout=self._timeout_s)
        except queue.Empty:
            return "it does not answer"

    def _store_problem(self) -> str | None:
        try:
            self._store.usage()
        except (OSError, TypeError, ValueError) as error:  # the last two for a wrong option in a Redis URL
            return str(error)
        return None

    def _threads_of(self, task: _TransferTask) -> _TransferThreads:
        if task.transfer.kind in ("find", "load"):
            return self._load_threads
        return self._snapshot_threads if task.transfer.snapshot else self._save_threads

    def _run(self, task: _TransferTask) -> bool:
        """Returns False if the task was given up while it ran."""
        with task.lock:
            if task.ended.is_set():
                return True
            task.has_begun = True
            task.deadline = min(task.deadline, time.monotonic() + self._timeout_s)
        fault = None
        try:
            match task.transfer.kind:
                case "find":
                    self._find(task)
                case "load":
                    self._load(task)
                case "save":
                    self._save(task)
                case "release":
                    self._store.release(task.transfer.lease or "")
        except _Abandoned:
            return False
        except _Corrupt as error:
            fault = _Fault("corrupt", f"the entry {error} is truncated or corrupt")
        except TimeoutError as error:
            fault = _Fault("late", f"the store does not answer: {error}")
        except Exception as error:  # whatever it is, the blocks can be recomputed
            fault = _Fault("refused", f"the store reports: {error}")
        return self._end(task, fault)

    def _end(self, task: _TransferTask, fault: _Fault | None) -> bool:
        """Reports the task's result. Returns False if it had already ended."""
        with task.lock:
            if task.ended.is_set():
                return False
            task.ended.set()
        with self._lock:
            del self._pending[task]
        cause, message = fault or (None, "")
        self.ended.put(TransferResult(task.transfer.number, task.moved_blocks, cause, message, task.snapshots))
        return True

    def _find(self, task: _TransferTask) -> None:
        assert task.transfer.search and self._snapshots
        task.snapshots = task.transfer.search.run(SnapshotsInStore(self._snapshots, self._store))
        self._last_progress_at = time.monotonic()

    def _load(self, task: _TransferTask) -> None:
        """Loads blocks in order and then any snapshot, up to the first entry that is missing or corrupt."""
        transfer = task.transfer
        for count in self._load_run(task, BlockRun(self._blocks, transfer.hashes, transfer.block_ids)):
            task.moved_blocks += count
        if transfer.snapshot and task.moved_blocks == len(transfer.hashes):
            assert self._snapshots
            runs = self._snapshots.runs(transfer.snapshot)
            if all(sum(self._load_run(task, run)) == len(run.hashes) for run in runs):
                task.snapshots = [transfer.snapshot.end]

    def _load_run(self, task: _TransferTask, run: BlockRun) -> Iterator[int]:
        """Yields the number of blocks that each batch has put in the cache."""
        for hashes, block_ids in self._batches(run, range(len(run.hashes))):
            keys = run.blocks.keys_of(hashes)
            found = dict(zip(keys, self._store.get(keys), strict=True))
            data, num_complete, corrupt_keys = run.blocks.unpack(hashes, found)
            if num_complete:
                with task.cache_access():
                    run.blocks.write(block_ids[:num_complete], data)
                yield num_complete
            if corrupt_keys:
                with contextlib.suppress(OSError):
                    self._store.delete(corrupt_keys)  # or a save would find them there, and never replace them
                raise _Corrupt(corrupt_keys[0])
            if num_complete < len(hashes):
                return

    def _save(self, task: _TransferTask) -> None:
        """Puts the blocks and any snapshot under the transfer's lease, and saves what the store lacks of them."""
        transfer = task.transfer
        for count in self._save_run(task, BlockRun(self._blocks, transfer.hashes, transfer.block_ids)):
            task.moved_blocks += count
        if snapshot := transfer.snapshot:
            assert self._snapshots
            num_written = sum(sum(self._save_run(task, run)) for run in self._snapshots.runs(snapshot))
            self._put_marks(self._snapshots.mark_keys(snapshot.marks), transfer.lease)
            task.snapshots = [snapshot.end] if num_written else []
        if transfer.chain:
            # A block is of no use without those before it. Marking them as used from last to first makes the store
            # evict a prompt's end before its beginning.
            self._wait_for_earlier_saves(task)
            self._store.hold(self._blocks.keys_of(transfer.chain[::-1]), None)

    def _save_run(self, task: _TransferTask, run: BlockRun) -> Iterator[int]:
        """Yields the number of blocks that each batch has put in the store."""
        is_stored = run.blocks.are_stored(run.hashes, self._store, task.transfer.lease)
        for hashes, block_ids in self._batches(run, [index for index, has in enumerate(is_stored) if not has]):
            with task.cache_access():
                data = run.blocks.read(block_ids)
            self._store.put(run.blocks.pack(hashes, data))
            yield len(hashes)

    def _put_marks(self, keys: list[str], lease: str | None) -> None:
        if not all(self._store.hold(keys, lease)):
            self._store.put({key: entries.pack(key, memoryview(b"")) for key in keys})

    def _wait_for_earlier_saves(self, task: _TransferTask) -> None:
        with self._lock:
            earlier = [other for other in self._pending if other.transfer.number < task.transfer.number]
        for other in earlier:
            if other.transfer.kind == "save" and not other.transfer.snapshot:
                other.ended.wait()

    def _batches(self, run: BlockRun, indices: Sequence[int]) -> Iterator[tuple[list[bytes], list[int]]]:
        """Yields the hashes and ids of a run's blocks at `indices`, and notes when each batch is done."""
        batch_blocks = max(_BATCH_BYTES // max(run.blocks.block_bytes, 1), 1)
        for start in range(0, len(indices), batch_blocks):
            batch = indices[start : start + batch_blocks]
            yield [run.hashes[index] for index in batch], [run.block_ids[index] for index in batch]
            self._last_progress_at = time.monotonic()

    def _enforce_deadlines(self) -> None:
        """The watchdog thread, which runs while any task is pending."""
        while True:
            time.sleep(_DEADLINE_CHECK_S)
            with self._lock:
                if not self._pending:
                    self._has_watchdog = False
                    return
                next_check_at = time.monotonic() + _DEADLINE_CHECK_S
                overdue = [task for task in self._pending if self._store_hangs or task.deadline < next_check_at]
            for task in overdue:
                self._give_up(task)

    def _give_up(self, task: _TransferTask) -> None:
        was_pending = self._end(task, _Fault("late", "it took longer than kv_store.timeout"))
        if not was_pending or not task.has_begun:
            return
        self._threads_of(task).replace_thread()
        # A store that has moved any batch since this task was started is only slow.
        started_at = task.deadline - self._timeout_s
        if not self._store_hangs and self._last_progress_at < started_at:
            self._store_hangs = True
            threading.Thread(target=self._wait_for_store, name="probe", daemon=True).start()

    def _wait_for_store(self) -> None:
        while self._store_problem():
            time.sleep(_PROBE_S)
        self._store_hangs = False
