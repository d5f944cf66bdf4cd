"""Medusa: head h guesses, from the target's final hidden state, the token h + 1 places after the target's own."""

import re
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from tune.engine.errors import ConfigError
from tune.engine.models.layers.basic import Linear, Vocabulary
from tune.engine.models.layers.blocks import Context
from tune.engine.models.layers.transformer import Transformer
from tune.engine.models.loading.weights import Checkpoint
from tune.kernels.interface import Ops


def rename(name: str) -> str:
    """From the original layout to vLLM's."""
    name = re.sub(r"^medusa_heads?\.", "", name)
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
    return re.sub(r"^(\d+)\.\d+\.(weight|bias)$", r"lm_heads.\1.\2", name)


class Medusa:
    """The weights say how many heads there are, since published configs understate it."""

    shape = None

    def __init__(self, ops: Ops, weights: Checkpoint, target: Transformer, most_drafts: int) -> None:
        names, width = weights.names, target.shape.width
        count = _how_many(lambda h: f"lm_heads.{h}.weight" in names)
        if not count:
            raise ConfigError("speculative.model has no Medusa heads: neither lm_heads.0.weight nor 0.1.weight")
        self.depth, self._dtype = min(count, most_drafts), ops.activation_dtype

        def linear(name: str) -> Linear:
            return Linear(ops, weights, width, {name: width}, f"{name}.bias" in names)

        def head(name: str) -> Vocabulary:
            return Vocabulary(ops, weights, name, target.shape.vocab_size, width, f"{name}.bias" in names)

        layers = _how_many(lambda layer: f"blocks.0.layers.{layer}.weight" in names)
        self._blocks = [[linear(f"blocks.{h}.layers.{i}") for i in range(layers)] for h in range(self.depth)]
        self._heads = [head(f"lm_heads.{h}") for h in range(self.depth)]
        unused = tuple(f"{part}.{h}." for part in ("blocks", "lm_heads") for h in range(self.depth, count))
        weights.finish(tuple(name for name in names if name.startswith(unused)))

    def read(self, target_states: Sequence[Tensor]) -> Tensor:
        return target_states[0].float()

    def remember(self, token_ids: Tensor, states: Tensor, contexts: Sequence[Context]) -> None:
        """It has no cache."""

    def guess(self, head: int, token_ids: Tensor, states: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Tensor]:
        x = states.to(self._dtype)
        for layer in self._blocks[head]:
            x = x + functional.silu(layer(x))
        return states, self._heads[head].logits(x)


def _how_many(exists: Callable[[int], bool]) -> int:
    count = 0
    while exists(count):
        count += 1
    return count
