"""How layers with different kinds of cache share one pool of blocks.

Layers are dealt into groups of one kind and about one size. A block holds some positions of one group's layers, and a
request has a block table for each group. A worker allocates as many tensors as the largest group has layers.

    layers    s0 s1 f2 s3 s4 f5        group 0: f2 f5     group 1: s0 s3     group 2: s1 s4
    tensors    0  0  0  1  1  1        so any block can serve any group
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from msgspec import Struct

from tune.engine.kv_cache.spec import CacheKind, CacheSpec, FullAttention, NoCache, SlidingWindow

_FULL = FullAttention()


class LayerSlot(NamedTuple):
    """Where one layer's pages lie."""

    group: int  # whose block table addresses them
    tensor: int  # which of the worker's cache tensors holds them


class CacheGroups(Struct, frozen=True):
    """The cache groups of a model, by kind. Those of full attention come first."""

    kinds: tuple[CacheKind, ...] = (_FULL,)

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], frees_windows: bool = True) -> Self:
        """Groups all of a model's layers. Unless it `frees_windows`, a sliding layer keeps every block."""
        layers_by_kind = Counter(
            _FULL if isinstance(spec.kind, SlidingWindow) and not frees_windows else spec.kind for spec in specs
        )
        group_size = min(layers_by_kind.values())
        kinds: list[CacheKind] = []
        for kind in sorted(layers_by_kind, key=lambda each: each != _FULL):
            kinds += [kind] * round(layers_by_kind[kind] / group_size)
        return cls(tuple(kinds))

    @property
    def count(self) -> int:
        return len(self.kinds)

    def blocks_for(self, tokens: int, block_size: int) -> int:
        """Returns the fewest blocks with which a request can grow to so many tokens."""
        return sum(kind.peak_blocks(tokens, block_size) for kind in self.kinds)

    def longest(self, num_blocks: int, block_size: int, context_len: int) -> int:
        """Returns the most tokens that one request can have in a pool of `num_blocks`, up to `context_len`."""
        lengths = range(1, context_len + 1)
        return bisect.bisect(lengths, num_blocks, key=lambda tokens: self.blocks_for(tokens, block_size))

    def mean_read(self, earlier: int) -> int:
        """Returns how many of the `earlier` positions before a token a layer reads, on average over the groups."""
        if self.kinds == (_FULL,):  # the simulator asks for every request in every step
            return earlier
        return -(-sum(kind.num_read(earlier) for kind in self.kinds) // self.count)

    def slots(self, specs: Sequence[CacheSpec], layers: range) -> list[LayerSlot]:
        """Returns a slot for each of a pipeline stage's `layers`. `specs` are those of the whole model."""
        num_dealt = Counter[CacheKind]()
        num_tensors = Counter[int]()  # that each group has filled on this stage
        slots = []
        for layer, spec in enumerate(specs[: layers.stop]):
            kind = spec.kind if spec.kind in self.kinds else _FULL
            group = self.kinds.index(kind) + num_dealt[kind] % self.kinds.count(kind)
            num_dealt[kind] += 1
            if layer in layers:
                slots.append(LayerSlot(group, num_tensors[group]))
                if not isinstance(kind, NoCache):  # or else the next layer may overwrite it
                    num_tensors[group] += 1
        return slots

    def tensors(self, specs: Sequence[CacheSpec], layers: range) -> list[CacheSpec]:
        """Returns what each of a stage's cache tensors holds. Layers that share one must have pages of one shape."""
        by_tensor: dict[int, CacheSpec] = {}
        for layer, slot in zip(layers, self.slots(specs, layers), strict=True):
            spec = specs[layer]
            first = by_tensor.setdefault(slot.tensor, spec)
            assert (first.kv_heads, first.head_size, first.dtype) == (spec.kv_heads, spec.head_size, spec.dtype)
        return list(by_tensor.values())

    def block_bytes(self, specs: Sequence[CacheSpec], layers: range, block_size: int) -> int:
        """Returns the memory that one block of the pool takes on a stage."""
        return sum(spec.page_bytes(block_size) for spec in self.tensors(specs, layers))
