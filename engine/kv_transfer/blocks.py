"""Turns a worker's cache blocks into entries, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tune.engine.kv_transfer import entries


@dataclass(frozen=True)
class Layers:
    """The KV caches of the layers that this worker has of one model: the target, or draft heads."""

    namespace: bytes  # of their entries' keys
    kv_heads: range  # those of the model that this worker has
    caches: Sequence[Tensor]  # each [block, KV head, ...]

    @property
    def entry_bytes(self) -> int:
        return len(self.caches) * self.caches[0][0, 0].nbytes

    def keys(self, block_hash: bytes) -> list[str]:
        return [entries.key_of(self.namespace, block_hash, head) for head in self.kv_heads]

    def read(self, block_ids: Sequence[int]) -> np.ndarray:
        """Copies blocks to the host, as bytes of shape [block, KV head, entry_bytes]."""
        ids = torch.tensor(block_ids, device=self.caches[0].device)
        blocks = torch.stack([cache[ids] for cache in self.caches], 2).contiguous()
        return blocks.flatten(2).view(torch.uint8).cpu().numpy()

    def write(self, block_ids: Sequence[int], data: np.ndarray) -> None:
        """Copies what `read` returned into these blocks."""
        first = self.caches[0]
        ids = torch.tensor(block_ids, device=first.device)
        blocks = torch.from_numpy(data).to(first.device).view(first.dtype).unflatten(2, (-1, *first.shape[2:]))
        for cache, layer in zip(self.caches, blocks.unbind(2), strict=True):
            cache[ids] = layer


class UnpackedBlocks(NamedTuple):
    """The blocks that a batch of entries gave."""

    data: list[np.ndarray]  # for each model, as `Layers.write` takes it
    num_complete: int  # the leading blocks of which every entry was there and intact
    corrupt_keys: list[str]


class Blocks:
    """A worker's cache blocks as entries. A block spans the target model and any heads that share its block table."""

    def __init__(self, models: Sequence[Layers]) -> None:
        self._models = models
        self.block_bytes = sum(model.entry_bytes * len(model.kv_heads) for model in models)

    def keys(self, block_hash: bytes) -> list[str]:
        return [key for model in self._models for key in model.keys(block_hash)]

    def read(self, block_ids: Sequence[int]) -> list[np.ndarray]:
        return [model.read(block_ids) for model in self._models]

    def write(self, block_ids: Sequence[int], data: Sequence[np.ndarray]) -> None:
        """Writes the first `len(block_ids)` blocks of the data."""
        for model, blocks in zip(self._models, data, strict=True):
            model.write(block_ids, blocks[: len(block_ids)])

    def pack(self, hashes: Sequence[bytes], data: Sequence[np.ndarray]) -> dict[str, bytes]:
        return {
            key: entries.pack(key, kv.data)
            for index, block_hash in enumerate(hashes)
            for model, blocks in zip(self._models, data, strict=True)
            for key, kv in zip(model.keys(block_hash), blocks[index], strict=True)
        }

    def unpack(self, hashes: Sequence[bytes], found: Mapping[str, bytes | memoryview | None]) -> UnpackedBlocks:
        data = [np.empty((len(hashes), len(model.kv_heads), model.entry_bytes), np.uint8) for model in self._models]
        num_complete = len(hashes)
        corrupt_keys = []
        for model, blocks in zip(self._models, data, strict=True):
            for index, block_hash in enumerate(hashes):
                for key, destination in zip(model.keys(block_hash), blocks[index], strict=True):
                    entry = found[key]
                    kv = None if entry is None else entries.unpack(key, entry, len(destination))
                    if kv is not None:
                        destination[:] = np.frombuffer(kv, np.uint8)
                        continue
                    num_complete = min(num_complete, index)
                    if entry is not None:
                        corrupt_keys.append(key)
        return UnpackedBlocks(data, num_complete, corrupt_keys)
