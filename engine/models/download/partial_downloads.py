"""Removes what a killed download has left in the hub's cache. The hub's client neither resumes nor removes it."""

import contextlib
import time

from tune.engine.models.download import cache

_QUIET_S = 2.0


def remove_abandoned(repository: str) -> None:
    """Deletes a repository's partial files that nobody is writing.

    A live download holds its file's lock. Some network file systems ignore locks, so the file must also stay unchanged
    for a moment.
    """
    from filelock import FileLock

    folder = cache.repository_folder(repository)
    # Older clients do resume theirs, which are named ETAG.incomplete and so do not match.
    for partial in (folder / "blobs").glob("*.*.incomplete"):
        lock = folder.parent / ".locks" / folder.name / f"{partial.name.partition('.')[0]}.lock"
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):  # a lock that is held raises an OSError
            written_at = partial.stat().st_mtime
            time.sleep(min(max(written_at + _QUIET_S - time.time(), 0), _QUIET_S))
            if partial.stat().st_mtime == written_at:
                partial.unlink()
