"""Keeps the header of a GGUF on the hub beside the place where the file will be, so that a plan needs no download."""

from pathlib import Path

from tune.engine.errors import ConfigError
from tune.engine.models.download import cache
from tune.engine.models.gguf import header
from tune.engine.models.gguf.header import Read
from tune.engine.models.gguf.split_set import Part

_SIZE_BYTES = 8  # a copy begins with the size of the whole file


def folder_for(snapshot: Path) -> Path:
    """Returns the folder with a snapshot's copies. It lies outside, where no other program takes them for models."""
    return snapshot.parents[1] / ".gguf_headers" / snapshot.name


def place_for(file: Path) -> Path | None:
    snapshot = cache.snapshot_of(file)
    return folder_for(snapshot) / file.relative_to(snapshot) if snapshot else None


def save(file: Path, file_bytes: int, read: Read, source: str) -> None:
    """Reads and checks the header of what will be `file`, and keeps it."""
    content = bytearray()

    def read_and_keep(start: int, count: int) -> bytes:
        piece = read(start, count)
        content.extend(piece)
        return piece

    size_bytes = header.parse(read_and_keep, file_bytes, source).size_bytes
    place = place_for(file)
    assert place
    cache.write(place, file_bytes.to_bytes(_SIZE_BYTES, "little") + content[:size_bytes])


def load(file: Path, copy: Path) -> Part:
    try:
        content = copy.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {copy}: {error.strerror}") from error
    file_bytes = int.from_bytes(content[:_SIZE_BYTES], "little")
    found = header.parse(lambda start, count: content[_SIZE_BYTES + start :][:count], file_bytes, str(copy))
    return Part(path=file, header=found)
