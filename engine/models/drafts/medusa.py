"""Medusa: head h guesses, from the target's final hidden state, the token h + 1 places after the target's own."""

import itertools
import re
from collections.abc import Collection, Sequence

from torch import Tensor
from torch.nn import functional

from tune.engine.errors import ConfigError
from tune.engine.kv_cache.spec import CacheSpec
from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import Linear, VocabParallelMatrix
from tune.engine.models.spec.rope import Rope


def rename(name: str) -> str:
    """Turns a tensor's name in the original layout into that in vLLM's."""
    name = re.sub(r"^medusa_heads?\.", "", name)
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
    return re.sub(r"^(\d+)\.\d+\.(weight|bias)$", r"lm_heads.\1.\2", name)


class Medusa:
    """Medusa heads, each a few residual blocks and a head. They have no attention, and so no cache.

    The checkpoint's tensor `names` say how many heads there are, since published configs understate it.
    """

    layer_range = range(0)

    def __init__(self, build: BuildContext, names: Collection[str], vocab_size: int, max_drafts: int) -> None:
        num_heads = _count("lm_heads.{}.weight", names)
        if not num_heads:
            raise ConfigError("speculative.model has no Medusa heads: neither lm_heads.0.weight nor 0.1.weight")
        self.depth = min(num_heads, max_drafts)
        self._dtype = build.ops.activation_dtype

        def linear(name: str) -> Linear:
            return Linear(build, build.hidden_size, {name: build.hidden_size}, bias=f"{name}.bias" in names)

        def head(name: str) -> VocabParallelMatrix:
            return VocabParallelMatrix(build, name, vocab_size, bias=f"{name}.bias" in names)

        layers = range(_count("blocks.0.layers.{}.weight", names))
        self._blocks = [[linear(f"blocks.{index}.layers.{layer}") for layer in layers] for index in range(self.depth)]
        self._heads = [head(f"lm_heads.{index}") for index in range(self.depth)]
        unused = range(self.depth, num_heads)
        build.weights.skip(tuple(f"{part}.{index}." for part in ("blocks", "lm_heads") for index in unused))
        build.weights.finish(())

    def cache_specs(self) -> list[CacheSpec]:
        return []

    def ropes(self) -> list[Rope | None]:
        return []

    def from_target(self, target_states: Tensor) -> Tensor:
        return target_states.float()

    def write_cache(self, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]) -> None:
        pass

    def guess(
        self, draft_index: int, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]
    ) -> tuple[Tensor, Tensor]:
        x = states.to(self._dtype)
        for layer in self._blocks[draft_index]:
            x = x + functional.silu(layer(x))
        return states, self._heads[draft_index].logits(x)


def _count(pattern: str, names: Collection[str]) -> int:
    """Returns how many tensors there are whose names follow the pattern, numbered from 0."""
    return next(index for index in itertools.count() if pattern.format(index) not in names)
