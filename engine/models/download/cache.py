"""Places in the hub's cache, which has a folder for each repository and in that a snapshot for each commit."""

import os
import re
import tempfile
from pathlib import Path

from tune.engine.errors import ConfigError


def repository_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repository.replace('/', '--')}"


def is_commit(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", text) is not None


def commit_of(folder: Path) -> str | None:
    """Returns the commit of a snapshot, or None for any other folder."""
    return folder.name if folder.parent.name == "snapshots" and is_commit(folder.name) else None


def snapshot_of(file: Path) -> Path | None:
    """Returns the snapshot that a file is in, at any depth."""
    return next(filter(commit_of, file.parents), None)


def snapshot_at(repository: str, commit: str) -> Path:
    return repository_folder(repository) / "snapshots" / commit


def known_commit(repository: str, revision: str) -> str | None:
    """Returns the commit that a branch or tag had when the hub was last asked."""
    if is_commit(revision):
        return revision
    reference = repository_folder(repository) / "refs" / revision
    commit = reference.read_text(errors="replace").strip() if os.path.isfile(reference) else ""
    return commit if is_commit(commit) else None


def earlier_commits(repository: str, revision: str) -> list[str]:
    """Returns the commits from which `note_commit` has moved a branch or tag, the latest first."""
    history = _history_of(repository, revision)
    return list(filter(is_commit, history.read_text(errors="replace").split())) if os.path.isfile(history) else []


def note_commit(repository: str, revision: str, commit: str) -> None:
    """Records a branch's commit, which the hub's client does not do for files that are fetched by commit."""
    known = known_commit(repository, revision)
    if known == commit:
        return
    if known:
        write(_history_of(repository, revision), "\n".join([known, *earlier_commits(repository, revision)]).encode())
    write(repository_folder(repository) / "refs" / revision, commit.encode())


def _history_of(repository: str, revision: str) -> Path:
    return repository_folder(repository) / ".earlier_refs" / revision


def write(path: Path, content: bytes) -> None:
    """Replaces a file in the cache in one step, since other processes may be reading it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (partial := Path(folder, "partial")).write_bytes(content)
            partial.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; set HF_HOME to another folder") from error
