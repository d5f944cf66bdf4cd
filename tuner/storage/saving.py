"""Writes files atomically, without losing a user's file or exposing private input. All of the tuner writes here."""

import contextlib
import errno
import itertools
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

# File modes, before the umask.
PRIVATE = 0o600
SHARED = 0o666


def save(
    path: Path,
    content: str | bytes,
    *,
    may_lose: Callable[[Path], bool] = lambda _: False,
    sources: Iterable[Path] = (),
    mode: int = SHARED,
) -> Path | None:
    """Writes a file atomically: a reader finds the old content or the new, also after a crash or on a full disk.

    An existing file is first backed up, unless `may_lose` allows losing it. Returns the backup's name, if there is one.
    The new file has no permission that `mode`, the file that it replaces, or the `sources` that it was made from lack.
    Raises OSError.
    """
    data = content.encode(errors="replace") if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # such as /dev/stdout, or a pipe
        path.write_bytes(data)
        return None
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    exists = target.exists()
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    backup = _backup_name(path) if exists and not may_lose(target) else None
    for source in (*sources, target):
        mode &= _allowed_mode(source, target)
    with _temporary_beside(target, data, mode) as temporary:
        if backup:
            save(backup, target.read_bytes(), sources=[target])
        temporary.replace(target)
    return backup


def unclaimed(path: Path, is_own: Callable[[Path], bool]) -> Path:
    """Returns the first of `path`, NAME.2.EXT, NAME.3.EXT… that is free or that `is_own` says tune wrote.

    It is for default names, which must not displace a user's file.
    """
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(2))
    names = itertools.chain([path], numbered)
    return next(each for each in names if not os.path.lexists(each) or (each.is_file() and is_own(each)))


def start_of(path: Path, count_bytes: int) -> bytes:
    """Returns the start of a file, by which to tell whose it is; or nothing, if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(count_bytes)
    return b""


def _backup_name(path: Path) -> Path:
    """Returns the first of NAME.old, NAME.old.2… that is free."""
    endings = itertools.chain(["old"], (f"old.{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.name}.{ending}") for ending in endings)
    return next(name for name in names if not os.path.lexists(name))


@contextlib.contextmanager
def _temporary_beside(target: Path, data: bytes, mode: int) -> Iterator[Path]:
    """Yields a synced file that holds `data`, and afterwards deletes it unless it has been renamed."""
    temporary = target.with_name(f".tune-{secrets.token_hex(8)}.tmp")
    try:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _allowed_mode(source: Path, target: Path) -> int:
    """Returns the permissions that let nobody read `target` who cannot read `source`."""
    if not source.exists():
        return SHARED
    source = source.resolve()
    folder = target.parent.stat()
    target_group = folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid()
    # A reader must be able to read the source, and to enter each folder above it that is not also above the target.
    requirements = [(source, stat.S_IROTH, stat.S_IRGRP)]
    requirements += [(each, stat.S_IXOTH, stat.S_IXGRP) for each in source.parents if each not in target.parents]
    mode = SHARED
    for path, others_bit, group_bit in requirements:
        status = path.stat()
        if status.st_mode & others_bit:
            continue
        admits_group = status.st_gid == target_group and status.st_mode & group_bit
        mode &= (PRIVATE | stat.S_IRWXG) if admits_group else PRIVATE
    return mode
