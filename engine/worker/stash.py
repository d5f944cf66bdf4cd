"""Keeps the target's hidden states until draft heads follow them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tune.engine.steps import Step
from tune.kernels.interface import Ops


class Stash:
    """A ring with a row for each token. The core says where a step's rows begin, and reads them before they are reused.

    A row has the states of the tapped layers side by side; or, if there are no taps, the final state.
    """

    def __init__(self, ops: Ops, num_rows: int, num_taps: int, hidden_size: int) -> None:
        shape = (num_rows, max(num_taps, 1), hidden_size)
        self._rows = torch.zeros(shape, dtype=ops.activation_dtype, device=ops.device.place)
        self._parts = self._rows.unbind(1)

    def keep(self, step: Step, states: Sequence[Tensor]) -> None:
        """Takes a step's final states, and then those of its taps."""
        if not step.chunks:
            return
        count = step.num_tokens
        first = step.chunks[0].stash_row
        before_end = min(count, len(self._rows) - first)
        for part, source in zip(self._parts, states[1:] or states, strict=True):
            part[first : first + before_end] = source[:before_end]
            if before_end < count:
                part[: count - before_end] = source[before_end:count]

    def take(self, rows: Tensor) -> Tensor:
        """Returns some rows. Those beyond the ring's end are at its start."""
        return self._rows.index_select(0, rows % len(self._rows)).flatten(1)
