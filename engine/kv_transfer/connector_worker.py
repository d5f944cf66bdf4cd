"""The worker's half of the KV connector. It runs transfers on threads, and ends each by its deadline."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tune.engine.kv_transfer.blocks import Blocks
from tune.engine.kv_transfer.interface import Store
from tune.engine.protocol import Transfer, TransferFault, TransferResult
from tune.kernels.device import Device

_BATCH_BYTES = 4 << 20  # in one call to the store, unless a single block is larger
_THREADS = 2  # for loads, and as many for saves and releases, so that no load waits behind those
_IDLE_S = 10.0  # a thread ends after this long without work
_DEADLINE_CHECK_S = 0.05
_PROBE_S = 1.0  # between attempts to reach a store that has hung
_RESULT_WAIT_S = 0.002  # short, since the step loop cannot take new requests meanwhile


class _Abandoned(Exception):
    """The transfer has been given up, so its blocks may belong to another request by now."""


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
    transfers fail at once until it answers again.
    """

    def __init__(self, blocks: Blocks, store: Store, device: Device, timeout_s: float) -> None:
        self.ended = queue.SimpleQueue[TransferResult]()
        self._blocks = blocks
        self._store = store
        self._device = device
        self._timeout_s = timeout_s
        self._batch_blocks = max(_BATCH_BYTES // blocks.block_bytes, 1)
        self._load_threads = _TransferThreads()
        self._save_threads = _TransferThreads()
        self._lock = threading.Lock()
        self._pending: dict[_TransferTask, None] = {}  # an ordered set, by deadline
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
                deadline = time.monotonic() + self._timeout_s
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
        return self._load_threads if task.transfer.kind == "load" else self._save_threads

    def _run(self, task: _TransferTask) -> bool:
        """Returns False if the task was given up while it ran."""
        with task.lock:
            if task.ended.is_set():
                return True
            task.has_begun = True
        fault = None
        try:
            match task.transfer.kind:
                case "load":
                    fault = self._load(task)
                case "save":
                    self._save(task)
                case "release":
                    self._store.release(task.transfer.lease or "")
        except _Abandoned:
            return False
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
        self.ended.put(TransferResult(task.transfer.number, task.moved_blocks, cause, message))
        return True

    def _load(self, task: _TransferTask) -> _Fault | None:
        """Loads blocks in order, up to the first that is missing or corrupt."""
        for hashes, block_ids in self._batches(task, range(len(task.transfer.hashes))):
            keys = self._keys_of(hashes)
            found = dict(zip(keys, self._store.get(keys), strict=True))
            data, num_complete, corrupt_keys = self._blocks.unpack(hashes, found)
            if num_complete:
                with task.cache_access():
                    self._blocks.write(block_ids[:num_complete], data)
                    task.moved_blocks += num_complete
            if corrupt_keys:
                with contextlib.suppress(OSError):
                    self._store.delete(corrupt_keys)  # or a save would find them there, and never replace them
                return _Fault("corrupt", f"the entry {corrupt_keys[0]} is truncated or corrupt")
            if num_complete < len(hashes):
                break
        return None

    def _save(self, task: _TransferTask) -> None:
        """Puts the blocks under the transfer's lease, if it has one, and saves those that the store lacks."""
        transfer = task.transfer
        keys_by_block = [self._blocks.keys(block_hash) for block_hash in transfer.hashes]
        keys = [key for block_keys in keys_by_block for key in block_keys]
        is_stored = dict(zip(keys, self._store.hold(keys, transfer.lease), strict=True))
        lacking = [index for index, block_keys in enumerate(keys_by_block) if not all(map(is_stored.get, block_keys))]
        for hashes, block_ids in self._batches(task, lacking):
            with task.cache_access():
                data = self._blocks.read(block_ids)
            self._store.put(self._blocks.pack(hashes, data))
            task.moved_blocks += len(hashes)
        if transfer.chain:
            # A block is of no use without those before it. Marking them as used from last to first makes the store
            # evict a prompt's end before its beginning.
            self._wait_for_earlier_saves(task)
            self._store.hold(self._keys_of(transfer.chain[::-1]), None)

    def _wait_for_earlier_saves(self, task: _TransferTask) -> None:
        with self._lock:
            earlier = [other for other in self._pending if other.transfer.number < task.transfer.number]
        for other in earlier:
            if other.transfer.kind == "save":
                other.ended.wait()

    def _keys_of(self, hashes: Sequence[bytes]) -> list[str]:
        return [key for block_hash in hashes for key in self._blocks.keys(block_hash)]

    def _batches(self, task: _TransferTask, indices: Sequence[int]) -> Iterator[tuple[list[bytes], list[int]]]:
        """Yields the hashes and ids of the transfer's blocks at `indices`, and notes when each batch is done."""
        transfer = task.transfer
        for start in range(0, len(indices), self._batch_blocks):
            batch = indices[start : start + self._batch_blocks]
            yield [transfer.hashes[index] for index in batch], [transfer.block_ids[index] for index in batch]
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
