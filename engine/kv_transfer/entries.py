"""The keys and the stored format of entries.

An entry is one KV head of one block, over the layers of one pipeline stage. So pools of any tensor sizes can share it.
"""

import hashlib
import json
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tune.engine.models.loading import checkpoint_files, checkpoints

FORMAT_VERSION = 1
# Raise it whenever a kernel's rounding or a cache's layout changes. Older entries are then never found, and age out.
_NUMERICS_VERSION = 1
_MAGIC = b"tuneKV%02d" % FORMAT_VERSION
_HEADER = struct.Struct("<8sII")  # the magic, the length of the KV, and the CRC-32 of key and KV


def namespace_of(*facts: object) -> bytes:
    """Returns a namespace for keys: a hash of all that decides an entry's bytes, other than its tokens."""
    return hashlib.sha256(json.dumps([_NUMERICS_VERSION, *facts], sort_keys=True).encode()).digest()


def identity_of(path: Path, files: Sequence[Path] | None = None) -> object:
    """Identifies a checkpoint, by its version on the hub or else by the hashes of its files, or of these `files`.

    The files are read whole, since a fine-tune may differ anywhere.
    """
    checkpoint = checkpoints.at(path)
    if checkpoint.hub_version:
        return checkpoint.hub_version
    existing = filter(Path.is_file, files or checkpoint.defining_files())
    with ThreadPoolExecutor() as pool:
        return list(pool.map(checkpoint_files.file_hash, existing))


def key_of(namespace: bytes, block_hash: bytes, kv_head: int) -> str:
    return hashlib.sha256(b"%b%b%d" % (namespace, block_hash, kv_head)).hexdigest()


def pack(key: str, kv: memoryview) -> bytes:
    return b"".join((_header(key, kv), kv))


def unpack(key: str, entry: bytes | memoryview, size_bytes: int) -> memoryview | None:
    """Returns the entry's KV, or None unless that has `size_bytes`, is intact and was written under this key."""
    kv = memoryview(entry)[_HEADER.size :]
    return kv if len(kv) == size_bytes and entry[: _HEADER.size] == _header(key, kv) else None


def _header(key: str, kv: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, len(kv), zlib.crc32(kv, zlib.crc32(key.encode())))
