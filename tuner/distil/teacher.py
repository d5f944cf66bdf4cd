"""What heads learn from: the model's embedding and LM head, over the tokens that its answers use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tune.engine.config.model import ModelConfig
from tune.engine.models.loading import hub
from tune.engine.models.loading.weights import StoredWeights, as_stored
from tune.tuner.distil.examples import TrainingExample

# Most of a small head's work is its LM head. So the draft vocabulary has only the commonest tokens: those that make
# up this share of the answers.
_VOCABULARY_COVERAGE = 0.98
# The target distribution is sharpened, since most accepted drafts are the model's likeliest token.
_INVERSE_TEMPERATURE = 2.0
_EXAMPLES_FOR_RMS = 200


@dataclass(frozen=True, kw_only=True)
class TrainingBatch:
    """Examples padded at the end to one length. Each tensor is [example, position, ...]."""

    final_states: Tensor  # at position i, the model's last hidden state for token i
    tapped_states: Tensor  # the tapped layers' states, side by side
    next_token_ids: Tensor  # token i + 1
    is_answer: Tensor  # whether the model generated that token

    def positions_with_a_target(self, ahead: int) -> tuple[Tensor, Tensor]:
        """Returns the examples and positions that are in an answer, and still are `ahead` positions later."""
        rows, positions = (self.is_answer[:, :-ahead] & self.is_answer[:, ahead:]).nonzero().T
        return rows, positions


class Teacher:
    """The parts of the target model that turn its kept hidden states into the distribution that heads learn."""

    def __init__(
        self, settings: ModelConfig, path: Path, examples: Sequence[TrainingExample], device: torch.device
    ) -> None:
        """`path` is the model's checkpoint."""
        self.config = hub.read_config(settings, path)
        self.spec = as_stored(hub.model_spec(settings, path), path)
        self.device = device
        weights = StoredWeights.of_model(path, self.spec)
        self.embedding = weights.peek("model.embed_tokens.weight").to(device)
        self.lm_head = self.embedding if self.spec.tied else weights.peek("lm_head.weight").to(device)
        self.draft_token_ids = _commonest_tokens(examples).to(device)
        # The LM head's rows for the draft vocabulary. Subtracting the mean row changes no probability, and leaves an
        # average token's logit at 0.
        self.draft_head = self.lm_head[self.draft_token_ids].float() - self.lm_head.mean(0, dtype=torch.float32)
        self.draft_head *= self.spec.logits_scale
        # The size of each dimension of the states, by which students normalize them.
        rms = _rms_of_states(examples[:_EXAMPLES_FOR_RMS]).to(device)
        self.final_rms = rms[0]
        self.tapped_rms = rms[1:].flatten()

    def batch(self, examples: Sequence[TrainingExample]) -> TrainingBatch:
        def padded(parts: list[Tensor]) -> Tensor:
            return pad_sequence(parts, batch_first=True).to(self.device)

        states = padded([each.states for each in examples]).float()
        return TrainingBatch(
            final_states=states[:, :, 0],
            tapped_states=states[:, :, 1:].flatten(2),
            next_token_ids=padded([each.token_ids[1:] for each in examples]),
            is_answer=padded([torch.arange(each.num_positions) >= each.answer_start for each in examples]),
        )

    def distribution(self, batch: TrainingBatch) -> Tensor:
        """Returns the next token's probabilities at each position, over the draft vocabulary."""
        return (batch.final_states @ self.draft_head.T * _INVERSE_TEMPERATURE).softmax(-1)


def _commonest_tokens(examples: Sequence[TrainingExample]) -> Tensor:
    """Returns the draft vocabulary, as the model's token ids in rising order."""
    answer_tokens = torch.cat([each.token_ids[each.answer_start + 1 :] for each in examples])
    counts, token_ids = answer_tokens.bincount().sort(descending=True)
    size = int((counts.cumsum(0) < _VOCABULARY_COVERAGE * counts.sum()).sum()) + 1
    return token_ids[:size].sort().values


def _rms_of_states(examples: Sequence[TrainingExample]) -> Tensor:
    """Returns [kinds of state, hidden size]. Only answers count, since a sequence's first states are huge."""
    states = torch.cat([each.states[each.answer_start + 1 :] for each in examples])
    return root_mean_square(states)


def root_mean_square(rows: Tensor) -> Tensor:
    """Returns the RMS over the first dimension, kept above zero so that one can divide by it."""
    return rows.float().square().mean(0).sqrt().clamp(min=1e-4)
