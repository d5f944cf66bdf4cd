"""The one way in which tune writes a file."""

import contextlib
import errno
import itertools
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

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
    """A reader finds the old content or the new, whole, also after a crash or on a full disk. Raises OSError.

    A file that is there is kept under the name that this returns, unless `may_lose` says that it need not be. The new
    file is no more open than `mode`, than the one that it replaces, or than the `sources` that it was made from.
    """
    data = content.encode(errors="replace") if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # such as /dev/stdout, or a pipe
        path.write_bytes(data)
        return None
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    if (is_there := target.exists()) and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    kept = _free_name_for_old(path) if is_there and not may_lose(target) else None
    with _draft_of(target, data, mode, [*sources, target]) as draft:
        if kept:
            save(kept, target.read_bytes(), sources=[target])
        draft.replace(target)
    return kept


def unclaimed(path: Path, is_own: Callable[[Path], bool]) -> Path:
    """For a name that the user did not choose. Returns it, or else a numbered one, that is free or holds tune's own."""
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(2))
    names = itertools.chain([path], numbered)
    return next(each for each in names if not os.path.lexists(each) or (each.is_file() and is_own(each)))


def start_of(path: Path, count_bytes: int) -> bytes:
    """Returns the start of a file, by which to tell whose it is; or nothing, if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(count_bytes)
    return b""


def _free_name_for_old(path: Path) -> Path:
    endings = itertools.chain(["old"], (f"old.{number}" for number in itertools.count(2)))
    return next(name for ending in endings if not os.path.lexists(name := path.with_name(f"{path.name}.{ending}")))


@contextlib.contextmanager
def _draft_of(target: Path, data: bytes, mode: int, sources: list[Path]) -> Iterator[Path]:
    draft = target.with_name(f".tune-{secrets.token_hex(8)}.tmp")
    for source in sources:
        mode &= _openness(source, target)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _openness(source: Path, target: Path) -> int:
    """Returns the permissions that let nobody read `target` who cannot read `source`."""
    if not source.exists():
        return SHARED
    source, folder = source.resolve(), target.parent.stat()
    group = folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid()  # of a new file there
    gates = [(source.stat(), stat.S_IROTH)]
    gates += [(each.stat(), stat.S_IXOTH) for each in source.parents if each not in target.parents]
    mode = SHARED
    for gate, for_others in gates:
        if not gate.st_mode & for_others:
            admits_group = gate.st_gid == group and gate.st_mode & for_others << 3
            mode &= PRIVATE | (stat.S_IRWXG if admits_group else 0)
    return mode
