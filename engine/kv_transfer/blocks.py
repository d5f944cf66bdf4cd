"""Turns a worker's cache blocks into entries, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tune.engine.kv_transfer import entries


@dataclass(frozen=True)
class Layers:
    """The caches of one model's layers, each as [block, KV head, ...]."""

    space: bytes
    kv_heads: range
    caches: Sequence[Tensor]

    @property
    def entry_bytes(self) -> int:
        return len(self.caches) * self.caches[0][0, 0].nbytes

    def keys(self, block_hash: bytes) -> list[str]:
        return [entries.key_of(self.space, block_hash, head) for head in self.kv_heads]

    def read(self, block_ids: Sequence[int]) -> np.ndarray:
        """Returns bytes as [block, KV head, entry]."""
        ids = torch.tensor(block_ids, device=self.caches[0].device)
        blocks = torch.stack([cache[ids] for cache in self.caches], 2).contiguous()
        return blocks.flatten(2).view(torch.uint8).cpu().numpy()

    def write(self, block_ids: Sequence[int], data: np.ndarray) -> None:
        first = self.caches[0]
        ids = torch.tensor(block_ids, device=first.device)
        blocks = torch.from_numpy(data).to(first.device).view(first.dtype).unflatten(2, (-1, *first.shape[2:]))
        for cache, layer in zip(self.caches, blocks.unbind(2), strict=True):
            cache[ids] = layer


class Blocks:
    """A block is whole only with the entries of all its parts: the model, and heads that share its block table."""

    def __init__(self, parts: Sequence[Layers]) -> None:
        self._parts = parts
        self.block_bytes = sum(part.entry_bytes * len(part.kv_heads) for part in parts)

    def keys(self, block_hash: bytes) -> list[str]:
        return [key for part in self._parts for key in part.keys(block_hash)]

    def read(self, block_ids: Sequence[int]) -> list[np.ndarray]:
        return [part.read(block_ids) for part in self._parts]

    def write(self, block_ids: Sequence[int], data: Sequence[np.ndarray]) -> None:
        for part, own in zip(self._parts, data, strict=True):
            part.write(block_ids, own[: len(block_ids)])

    def pack(self, hashes: Sequence[bytes], data: Sequence[np.ndarray]) -> dict[str, bytes]:
        return {
            key: entries.pack(key, kv.data)
            for index, block_hash in enumerate(hashes)
            for part, own in zip(self._parts, data, strict=True)
            for key, kv in zip(part.keys(block_hash), own[index], strict=True)
        }

    def unpack(
        self, hashes: Sequence[bytes], found: Mapping[str, bytes | None]
    ) -> tuple[list[np.ndarray], int, list[str]]:
        """Returns the data, how many leading blocks of it are whole, and the keys of all corrupt entries."""
        data = [np.empty((len(hashes), len(part.kv_heads), part.entry_bytes), np.uint8) for part in self._parts]
        whole, corrupt = len(hashes), []
        for part, own in zip(self._parts, data, strict=True):
            for index, block_hash in enumerate(hashes):
                for key, place in zip(part.keys(block_hash), own[index], strict=True):
                    if (entry := found[key]) is not None and (kv := entries.unpack(key, entry, len(place))):
                        place[:] = np.frombuffer(kv, np.uint8)
                    else:
                        whole = min(whole, index)
                        corrupt += [key] * (entry is not None)
        return data, whole, corrupt
