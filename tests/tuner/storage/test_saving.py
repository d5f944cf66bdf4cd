"""A file is written whole or not at all, and nothing is lost or laid open by it."""

import os
import re
import resource
import signal
from pathlib import Path

import pytest

from tune.tuner.storage.saving import save


@pytest.fixture
def little_room():
    """No file can grow beyond 100 bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def save_there(*arguments, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            save(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    yield save_there
    signal.signal(signal.SIGXFSZ, handler)


def contents():
    return {file.name: file.read_text() for file in Path().iterdir()}


@pytest.mark.parametrize("may_lose", [True, False])
def test_a_full_disk_leaves_the_old_file_and_no_fragment(little_room, may_lose):
    Path("out").write_text("old")
    with pytest.raises(OSError, match="too large"):
        little_room(Path("out"), "new" * 100, may_lose=lambda _: may_lose)
    assert contents() == {"out": "old"}


def test_no_kept_file_replaces_another():
    assert [save(Path("out"), text) for text in "abc"] == [None, Path("out.old"), Path("out.old.2")]
    assert contents() == {"out": "c", "out.old": "a", "out.old.2": "b"}


def test_a_link_stays_a_link_and_a_pipe_a_pipe():
    Path("link").symlink_to("real")
    save(Path("link"), "new")
    assert Path("link").is_symlink() and Path("real").read_text() == "new"
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        save(Path("pipe"), "new")
        assert reader.read() == "new"


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o755, 0o400, 0o600), (0o700, 0o644, 0o600)],
    ids=oct,
)
def test_whoever_cannot_read_the_source_cannot_read_the_result(folder_mode, file_mode, expected):
    (source := Path("folder/source")).parent.mkdir()
    source.touch()
    source.chmod(file_mode)
    source.parent.chmod(folder_mode)
    mask = os.umask(0o022)
    save(Path("out"), "new", sources=[source])
    os.umask(mask)
    assert Path("out").stat().st_mode & 0o777 == expected


def test_a_private_file_stays_private():
    Path("out").touch(0o600)
    save(Path("out"), "new")
    assert [file.stat().st_mode & 0o777 for file in Path().iterdir()] == [0o600, 0o600]


def test_nothing_else_in_the_tuner_writes_a_whole_file(repository):
    sources = [repository / "cli.py", *(repository / "tuner").rglob("*.py")]
    writers = [file.name for file in sources if re.search(r"\.write_(text|bytes)\(|shutil\.copy", file.read_text())]
    assert writers == ["saving.py"]
