"""A store in a folder, which processes on any number of machines share.

kv-v1/entries/ab/abcd...   an entry; its mtime is its last use
kv-v1/leases/ID            a lease's keys, one on each line; its mtime is its expiry
kv-v1/size                 an upper bound on the entries' bytes; also the file that writers lock
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.kv_store import KvStoreConfig
from tune.engine.kv_transfer.entries import FORMAT_VERSION
from tune.engine.kv_transfer.interface import STORE_IS_FULL, StoreUsage

_LOW_WATER = 0.9  # eviction goes down to this share of the size, so that the folder is seldom listed whole
_PARTIAL_SUFFIX = ".part"  # of an entry that is still being written
_ABANDONED_AFTER_S = 600  # a partial file of this age has lost its writer, and may be evicted
_SIZE_DIGITS = 20


class _EntryFile(NamedTuple):
    """A file among the entries. They sort from the least recently used."""

    used_at: float
    size_bytes: int
    path: str


class FolderStore:
    """A `Store` with a file for each entry. Nothing is synced: an entry torn by a power cut fails its checksum."""

    def __init__(self, settings: KvStoreConfig) -> None:
        self._root = Path(settings.path or "").expanduser().absolute() / f"kv-v{FORMAT_VERSION}"
        self._max_bytes = settings.max_bytes
        self._lease_s = parse_duration_s(settings.lease)
        self._swept_at = 0.0

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = [None] * len(keys)
        for index, key in enumerate(keys):
            with suppress(FileNotFoundError), open(self._path_of(key), "rb", buffering=0) as file:
                found[index] = file.readall()
                with suppress(OSError):  # a read-only folder still serves
                    os.utime(file.fileno())
        return found

    def hold(self, keys: Sequence[str], lease: str | None) -> list[bool]:
        if lease:
            with self._locked(), open(self._root / "leases" / lease, "ab", buffering=0) as file:
                file.write("".join(f"{key}\n" for key in keys).encode())
                expires_at = time.time() + self._lease_s
                os.utime(file.fileno(), (expires_at, expires_at))
                if time.time() > self._swept_at + self._lease_s:
                    self._sweep_leases()
        return [_touch(self._path_of(key)) for key in keys]

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Writes each entry under another name and then renames it, so that no reader sees a part.

        The partial files get their full length under the lock, so they count towards the size while they are written.
        """
        partials = {f"{self._path_of(key)}.{os.urandom(4).hex()}{_PARTIAL_SUFFIX}": key for key in entries}
        try:
            with self._locked() as size_fd:
                size_bytes = self._make_room(size_fd, sum(map(len, entries.values())))
                os.pwrite(size_fd, b"%0*d" % (_SIZE_DIGITS, size_bytes), 0)
                for partial, key in partials.items():
                    os.makedirs(os.path.dirname(partial), exist_ok=True)
                    with open(partial, "wb") as file:
                        file.truncate(len(entries[key]))
            for partial, key in partials.items():
                with open(partial, "r+b") as file:
                    file.write(entries[key])
                os.replace(partial, self._path_of(key))
        except OSError:
            for partial in partials:
                _remove(partial)
            raise

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            _remove(self._path_of(key))

    def release(self, lease: str) -> None:
        _remove(self._root / "leases" / lease)

    def usage(self) -> StoreUsage:
        with self._locked() as size_fd:
            size_bytes = self._make_room(size_fd, 0)
            leases = self._sweep_leases()
        return StoreUsage(size_bytes, len(leases))

    def _path_of(self, key: str) -> str:
        return f"{self._root}/entries/{key[:2]}/{key}"

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Locks the size file, and yields its descriptor. The folder is made anew, as it may be deleted at any time."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        (self._root / "leases").mkdir(exist_ok=True)
        size_fd = os.open(self._root / "size", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(size_fd, fcntl.LOCK_EX)
            yield size_fd
        finally:
            os.close(size_fd)

    def _make_room(self, size_fd: int, more_bytes: int) -> int:
        """Evicts entries if `more_bytes` would not fit otherwise. Returns the size with those bytes."""
        recorded = os.pread(size_fd, _SIZE_DIGITS, 0)
        if len(recorded) == _SIZE_DIGITS and recorded.isdigit() and int(recorded) + more_bytes <= self._max_bytes:
            return int(recorded) + more_bytes
        files = sorted(self._list_files())
        size_bytes = more_bytes + sum(file.size_bytes for file in files)
        if size_bytes > self._max_bytes and more_bytes <= self._max_bytes:
            size_bytes = self._evict(files, size_bytes)
        if size_bytes > self._max_bytes:
            raise OSError(errno.ENOSPC, STORE_IS_FULL)
        return size_bytes

    def _evict(self, files: Sequence[_EntryFile], size_bytes: int) -> int:
        """Removes files, in that order, until the size is at the low-water mark. Returns the size that is left."""
        leased = {key for keys in self._sweep_leases() for key in keys}
        abandoned_before = time.time() - _ABANDONED_AFTER_S
        for file in files:
            if size_bytes <= _LOW_WATER * self._max_bytes:
                break
            is_being_written = file.path.endswith(_PARTIAL_SUFFIX) and file.used_at >= abandoned_before
            if not is_being_written and os.path.basename(file.path) not in leased:
                _remove(file.path)
                size_bytes -= file.size_bytes
        return size_bytes

    def _list_files(self) -> Iterator[_EntryFile]:
        for folder, _, names in os.walk(self._root / "entries"):
            for name in names:
                path = f"{folder}/{name}"
                with suppress(FileNotFoundError):
                    status = os.stat(path)
                    yield _EntryFile(status.st_mtime, status.st_size, path)

    def _sweep_leases(self) -> list[list[str]]:
        """Removes the leases that have expired, and returns the keys of each of the others."""
        self._swept_at = time.time()
        leases = []
        for file in (self._root / "leases").iterdir():
            with suppress(FileNotFoundError):
                if file.stat().st_mtime < self._swept_at:
                    file.unlink()
                else:
                    leases.append(file.read_text(errors="replace").split())
        return leases


def _touch(path: str) -> bool:
    """Marks a file as used. Returns whether it exists."""
    now_ns = time.time_ns()  # the file system's own clock is too coarse to keep the order of uses
    try:
        os.utime(path, ns=(now_ns, now_ns))
    except FileNotFoundError:
        return False
    return True


def _remove(path: str | Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)
