"""What heads learn from: the model's embedding and head, over the tokens that its answers use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tune.engine.models import families
from tune.engine.models.loading.weights import Checkpoint, as_stored
from tune.tuner.distil.answers import Answer

# Most of a small head's work is the vocabulary. So it keeps the commonest tokens, up to this share of the answers.
_COVERAGE = 0.98
_SHARPNESS = 2.0  # most of what is accepted is the model's likeliest token


@dataclass(frozen=True)
class Batch:
    """Position i has the model's states at token i. All is [answer, position, ...], padded at the end."""

    final: Tensor
    taps: Tensor
    next_ids: Tensor  # token i + 1
    is_answer: Tensor  # whether that token was the model's own

    def places(self, ahead: int) -> tuple[Tensor, Tensor]:
        """Returns the answers and positions from which a guess reaches the state `ahead` later."""
        rows, positions = (self.is_answer[:, :-ahead] & self.is_answer[:, ahead:]).nonzero().T
        return rows, positions


class Teacher:
    def __init__(self, folder: Path, config: dict[str, Any], answers: Sequence[Answer], place: torch.device) -> None:
        self.config, self.spec, self.place = config, as_stored(families.read(config), folder), place
        weights = Checkpoint.of_model(folder, self.spec)
        self.embedding = weights.peek("model.embed_tokens.weight").to(place)
        self.whole_head = self.embedding if self.spec.tied else weights.peek("lm_head.weight").to(place)
        counts, order = (
            torch.cat([each.token_ids[each.first + 1 :] for each in answers]).bincount().sort(descending=True)
        )
        self.token_ids = order[: int((counts.cumsum(0) < _COVERAGE * counts.sum()).sum()) + 1].sort().values.to(place)
        # Moving all rows alike changes no probability, and leaves an average token's logit at 0.
        self.head = self.whole_head[self.token_ids].float() - self.whole_head.mean(0, dtype=torch.float32)
        # Of each state's dimensions. A sequence's first states are huge, and left out.
        self.scales = torch.cat([each.states[each.first :][1:] for each in answers[:200]]).float().square().mean(0)
        self.scales = self.scales.sqrt().clamp(min=1e-4).to(place)

    def batch(self, answers: Sequence[Answer]) -> Batch:
        def padded(parts: list[Tensor]) -> Tensor:
            return pad_sequence(parts, batch_first=True).to(self.place)

        states = padded([each.states for each in answers]).float()
        is_answer = padded([torch.arange(len(each.states)) >= each.first for each in answers])
        return Batch(
            states[:, :, 0], states[:, :, 1:].flatten(2), padded([each.token_ids[1:] for each in answers]), is_answer
        )

    def distribution(self, batch: Batch) -> Tensor:
        """Of the next token, at each position."""
        return (batch.final @ self.head.T * _SHARPNESS).softmax(-1)
