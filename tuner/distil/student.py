"""The interface between the training loop and each kind of heads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tune.tuner.distil.teacher import TrainingBatch


@dataclass(frozen=True, kw_only=True)
class DraftPrediction:
    """A student's predictions for one draft token, such as the first, at all positions of a batch that have one."""

    rows: Tensor  # [predictions]: the example in the batch
    positions: Tensor  # [predictions]: the position whose next token is predicted
    logprobs: Tensor  # [predictions, draft vocabulary]
    auxiliary_loss: Tensor | float = 0.0


class Student(nn.Module, ABC):
    """Heads as a torch module that can be trained. engine/models/drafts has the same heads for inference."""

    learning_rate: float  # at its peak

    @abstractmethod
    def predict(self, batch: TrainingBatch) -> Iterator[DraftPrediction]:
        """Yields the predictions for the first draft token, for the second, and so on."""

    @abstractmethod
    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns config.json and the tensors, in the method's published layout."""
