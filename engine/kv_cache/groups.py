"""How layers of two kinds share one pool of blocks. It imports no torch, so the core and a plan can count too.

Layers are dealt into groups of one kind and about one size. A block holds some positions of one group's layers, and a
request has a block table for each group. A sliding group gives back the blocks that its window has left.

    layers   s0 s1 f2 s3 s4 f5        group 0: f2 f5     group 1: s0 s3     group 2: s1 s4
    caches    0  0  0  1  1  1        so any block can serve any group
"""

import bisect
from collections import Counter
from typing import NamedTuple, Self

from msgspec import Struct

from tune.engine.models.spec.architecture import Architecture


class CacheGroups(Struct, frozen=True):
    """The full groups come first."""

    full: int = 1
    sliding: int = 0
    window: int = 0

    @classmethod
    def of(cls, model: Architecture) -> Self:
        if not model.window:
            return cls()
        counts = (model.layers - len(model.sliding), len(model.sliding))
        size = min(filter(None, counts))
        return cls(round(counts[0] / size), round(counts[1] / size), model.window)

    @property
    def count(self) -> int:
        return self.full + self.sliding

    def span(self, block_size: int) -> int:
        """Returns the most blocks that one token's window touches."""
        return -(-(self.window - 1) // block_size) + 1

    def blocks_for(self, tokens: int, block_size: int) -> int:
        """Returns the fewest with which a request can get so far."""
        blocks = -(-tokens // block_size)
        return self.full * blocks + self.sliding * min(blocks, self.span(block_size))

    def longest(self, num_blocks: int, block_size: int, context_len: int) -> int:
        """Returns the most tokens that one request can have."""
        return bisect.bisect(range(1, context_len + 1), num_blocks, key=lambda each: self.blocks_for(each, block_size))

    def places(self, model: Architecture, layers: range) -> list["Place"]:
        """Of a stage's layers. An encoder's keys are of no use after their layer, so it has one cache for all."""
        dealt, filled, places = Counter[bool](), Counter[int](), []
        for layer in range(layers.stop):
            slides = bool(self.sliding) and layer in model.sliding
            group = self.full + dealt[slides] % self.sliding if slides else dealt[slides] % self.full
            dealt[slides] += 1
            if layer in layers:
                places.append(Place(group, filled[group]))
                filled[group] += model.is_causal
        return places

    def num_caches(self, model: Architecture, layers: range) -> int:
        return 1 + max(place.cache for place in self.places(model, layers))


class Place(NamedTuple):
    group: int
    cache: int
