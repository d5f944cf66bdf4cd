"""What a worker needs of draft heads."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from tune.engine.models.layers.interface import CachedLayers, LayerInputs


class Heads(CachedLayers, Protocol):
    """A small model that guesses tokens from the target's hidden states.

    Its own states are float32 rows of the target's hidden size.
    """

    @property
    def depth(self) -> int:
        """The most tokens that it can draft in a row."""

    def from_target(self, target_states: Tensor) -> Tensor:
        """Turns the target's final hidden states, or those of its tapped layers side by side, into its own."""

    def write_cache(self, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]) -> None:
        """Fills its KV cache for positions whose next token is known."""

    def guess(
        self, draft_index: int, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]
    ) -> tuple[Tensor, Tensor]:
        """Returns the states for the next draft, and the logits of this one."""
