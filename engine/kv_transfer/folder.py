"""A store in a folder, which processes on any number of machines share.

kv-v1/entries/ab/abcd...   an entry; its time of change is its last use
kv-v1/leases/ID            keys, one on each line; its time of change is its expiry
kv-v1/size                 the entries' bytes, or more; also the lock for changing that
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import KvStoreConfig
from tune.engine.kv_transfer.entries import FORMAT_VERSION
from tune.engine.kv_transfer.store import FULL, Usage

_LOW_WATER = 0.9  # of the size, so that the folder is seldom read whole
_DRAFT, _DRAFT_LIFE_S = ".part", 600
_SIZE_DIGITS = 20


class FolderStore:
    """Nothing is synced: an entry that a power cut has torn fails its checksum."""

    def __init__(self, settings: KvStoreConfig) -> None:
        self._root = Path(settings.path or "").expanduser().absolute() / f"kv-v{FORMAT_VERSION}"
        self._max_bytes, self._lease_s = settings.max_bytes, parse_duration_s(settings.lease)
        self._swept_at = 0.0

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = [None] * len(keys)
        for index, key in enumerate(keys):
            with suppress(FileNotFoundError), open(self._file(key), "rb", buffering=0) as file:
                found[index] = file.readall()
                with suppress(OSError):  # a folder that can only be read still serves
                    os.utime(file.fileno())
        return found

    def hold(self, keys: Sequence[str], lease: str | None) -> list[bool]:
        if lease:
            with self._locked(), open(self._root / "leases" / lease, "ab", buffering=0) as file:
                file.write("".join(f"{key}\n" for key in keys).encode())
                os.utime(file.fileno(), (time.time() + self._lease_s,) * 2)
                if time.time() > self._swept_at + self._lease_s:
                    self._leases()
        return [_touch(self._file(key)) for key in keys]

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Drafts get their full length under the lock, so they count while they are written."""
        drafts = {f"{self._file(key)}.{os.urandom(4).hex()}{_DRAFT}": key for key in entries}
        try:
            with self._locked() as lock:
                size_bytes = self._with_room_for(lock, sum(map(len, entries.values())))
                os.pwrite(lock, b"%0*d" % (_SIZE_DIGITS, size_bytes), 0)
                for draft, key in drafts.items():
                    os.makedirs(os.path.dirname(draft), exist_ok=True)
                    with open(draft, "wb") as file:
                        file.truncate(len(entries[key]))
            for draft, key in drafts.items():
                with open(draft, "r+b") as file:
                    file.write(entries[key])
                os.replace(draft, self._file(key))
        except OSError:
            for draft in drafts:
                _remove(draft)
            raise

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            _remove(self._file(key))

    def release(self, lease: str) -> None:
        _remove(self._root / "leases" / lease)

    def usage(self) -> Usage:
        with self._locked() as lock:
            return Usage(self._with_room_for(lock, 0), len(self._leases()))

    def _file(self, key: str) -> str:
        return f"{self._root}/entries/{key[:2]}/{key}"

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The folder may have been cleared away at any time."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        (self._root / "leases").mkdir(exist_ok=True)
        lock = os.open(self._root / "size", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
        finally:
            os.close(lock)

    def _with_room_for(self, lock: int, more_bytes: int) -> int:
        """Returns the size with those bytes."""
        noted = os.pread(lock, _SIZE_DIGITS, 0)
        if len(noted) == _SIZE_DIGITS and noted.isdigit() and int(noted) + more_bytes <= self._max_bytes:
            return int(noted) + more_bytes
        files, now = sorted(self._files()), time.time()
        size_bytes = more_bytes + sum(size for _, size, _ in files)
        if size_bytes > self._max_bytes >= more_bytes:
            held = {key for keys in self._leases() for key in keys}
            for used, size, path in files:
                if size_bytes <= _LOW_WATER * self._max_bytes:
                    break
                if os.path.basename(path) not in held and (not path.endswith(_DRAFT) or used < now - _DRAFT_LIFE_S):
                    _remove(path)
                    size_bytes -= size
        if size_bytes > self._max_bytes:
            raise OSError(errno.ENOSPC, FULL)
        return size_bytes

    def _files(self) -> Iterator[tuple[float, int, str]]:
        for folder, _, names in os.walk(self._root / "entries"):
            for name in names:
                with suppress(FileNotFoundError):
                    status = os.stat(path := f"{folder}/{name}")
                    yield status.st_mtime, status.st_size, path

    def _leases(self) -> list[list[str]]:
        """Returns the keys of each, and removes those that have expired."""
        found, self._swept_at = [], time.time()
        for file in (self._root / "leases").iterdir():
            with suppress(FileNotFoundError):
                if file.stat().st_mtime < self._swept_at:
                    file.unlink()
                else:
                    found.append(file.read_text(errors="replace").split())
        return found


def _touch(path: str) -> bool:
    try:
        os.utime(path, ns=(time.time_ns(),) * 2)  # the file system's own clock is too coarse to keep their order
    except FileNotFoundError:
        return False
    return True


def _remove(path: str | Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)
