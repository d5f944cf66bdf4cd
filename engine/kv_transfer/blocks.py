"""Turns a worker's cache blocks into entries, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.interface import Store


@dataclass(frozen=True)
class Layers:
    """Some of a worker's caches that have the same KV heads, and so share entries.

    A cache that is not split by head, as a latent one or a recurrent state, counts as one head.
    """

    namespace: bytes  # of their entries' keys
    kv_heads: range  # those of the model that this worker has
    caches: Sequence[Tensor]  # each [block, KV head, ...], all of one dtype

    @property
    def entry_bytes(self) -> int:
        return sum(cache[0, 0].nbytes for cache in self.caches)

    def keys(self, block_hash: bytes) -> list[str]:
        return [entries.key_of(self.namespace, block_hash, head) for head in self.kv_heads]

    def read(self, block_ids: Sequence[int]) -> np.ndarray:
        """Copies blocks to the host, as bytes of shape [block, KV head, entry_bytes]."""
        ids = torch.tensor(block_ids, device=self.caches[0].device)
        blocks = torch.cat([cache[ids].flatten(2) for cache in self.caches], 2).contiguous()
        return blocks.view(torch.uint8).cpu().numpy()

    def write(self, block_ids: Sequence[int], data: np.ndarray) -> None:
        """Copies what `read` returned into these blocks."""
        first = self.caches[0]
        ids = torch.tensor(block_ids, device=first.device)
        blocks = torch.from_numpy(data).to(first.device).view(first.dtype)
        sizes = [cache[0, 0].numel() for cache in self.caches]
        for cache, layer in zip(self.caches, blocks.split(sizes, 2), strict=True):
            cache[ids] = layer.unflatten(2, cache.shape[2:])


class UnpackedBlocks(NamedTuple):
    """The blocks that a batch of entries gave."""

    data: list[np.ndarray]  # for each part, as `Layers.write` takes it
    num_complete: int  # the leading blocks of which every entry was there and intact
    corrupt_keys: list[str]


class Blocks:
    """A worker's cache blocks as entries. A block spans the target model and any heads that share its block table.

    A pipeline stage may have no such cache. Its blocks then have no entries, and are always there.
    """

    def __init__(self, parts: Sequence[Layers]) -> None:
        self._parts = parts
        self.block_bytes = sum(part.entry_bytes * len(part.kv_heads) for part in parts)

    def keys(self, block_hash: bytes) -> list[str]:
        return [key for part in self._parts for key in part.keys(block_hash)]

    def keys_of(self, hashes: Sequence[bytes]) -> list[str]:
        return [key for block_hash in hashes for key in self.keys(block_hash)]

    def are_stored(self, hashes: Sequence[bytes], store: Store, lease: str | None) -> list[bool]:
        """Says which blocks have all their entries in a store, and holds those as `Store.hold` does."""
        keys = self.keys_of(hashes)
        is_stored = store.hold(keys, lease) if keys else []
        per_block = sum(len(part.kv_heads) for part in self._parts)
        return [all(is_stored[index * per_block : (index + 1) * per_block]) for index in range(len(hashes))]

    def read(self, block_ids: Sequence[int]) -> list[np.ndarray]:
        return [part.read(block_ids) for part in self._parts]

    def write(self, block_ids: Sequence[int], data: Sequence[np.ndarray]) -> None:
        """Writes the first `len(block_ids)` blocks of the data."""
        for part, blocks in zip(self._parts, data, strict=True):
            part.write(block_ids, blocks[: len(block_ids)])

    def pack(self, hashes: Sequence[bytes], data: Sequence[np.ndarray]) -> dict[str, bytes]:
        return {
            key: entries.pack(key, kv.data)
            for index, block_hash in enumerate(hashes)
            for part, blocks in zip(self._parts, data, strict=True)
            for key, kv in zip(part.keys(block_hash), blocks[index], strict=True)
        }

    def unpack(self, hashes: Sequence[bytes], found: Mapping[str, bytes | memoryview | None]) -> UnpackedBlocks:
        data = [np.empty((len(hashes), len(part.kv_heads), part.entry_bytes), np.uint8) for part in self._parts]
        num_complete = len(hashes)
        corrupt_keys = []
        for part, blocks in zip(self._parts, data, strict=True):
            for index, block_hash in enumerate(hashes):
                for key, destination in zip(part.keys(block_hash), blocks[index], strict=True):
                    entry = found[key]
                    kv = None if entry is None else entries.unpack(key, entry, len(destination))
                    if kv is not None:
                        destination[:] = np.frombuffer(kv, np.uint8)
                        continue
                    num_complete = min(num_complete, index)
                    if entry is not None:
                        corrupt_keys.append(key)
        return UnpackedBlocks(data, num_complete, corrupt_keys)


class BlockRun(NamedTuple):
    """Some blocks to copy, with their hashes and the form of their entries."""

    blocks: Blocks
    hashes: Sequence[bytes]
    block_ids: Sequence[int]
