"""Medusa heads, for training."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from tune.tuner.distil.student import DraftPrediction, Student
from tune.tuner.distil.teacher import Teacher, TrainingBatch


class MedusaStudent(Student):
    """For each draft token, a residual block and an LM head, which read the model's final state.

    Each LM head starts from the model's own. Tokens outside the draft vocabulary keep a logit of 0.
    States are divided by their RMS in training, and the checkpoint has that folded into the weights.
    """

    learning_rate = 2e-3

    def __init__(self, teacher: Teacher, num_heads: int) -> None:
        super().__init__()
        self._teacher = teacher
        hidden_size = teacher.spec.hidden_size
        self.blocks = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(num_heads))
        for parameter in self.blocks.parameters():
            nn.init.zeros_(parameter)
        self.heads = nn.ParameterList(teacher.draft_head * teacher.final_rms / 2 for _ in range(num_heads))
        # In the softmax, all other tokens together weigh as much as one token with this logit.
        num_other_tokens = teacher.spec.vocab_size - len(teacher.draft_token_ids)
        self._logit_of_other_tokens = math.log(max(num_other_tokens, 1e-30))

    def predict(self, batch: TrainingBatch) -> Iterator[DraftPrediction]:
        rms = self._teacher.final_rms
        for ahead, (block, head) in enumerate(zip(self.blocks, self.heads, strict=True), 1):
            rows, positions = batch.positions_with_a_target(ahead)
            states = batch.final_states[rows, positions]
            logits = (states + functional.silu(block(states / rms))) / rms @ head.T
            with_other_tokens = functional.pad(logits, (0, 1), value=self._logit_of_other_tokens)
            logprobs = with_other_tokens.log_softmax(1)[:, :-1]
            yield DraftPrediction(rows=rows, positions=positions + ahead, logprobs=logprobs)

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        spec = self._teacher.spec
        rms = self._teacher.final_rms
        tensors = {}
        for index, (block, head) in enumerate(zip(self.blocks, self.heads, strict=True)):
            tensors[f"blocks.{index}.layers.0.weight"] = block.get_parameter("weight") / rms
            tensors[f"blocks.{index}.layers.0.bias"] = block.get_parameter("bias")
            full_head = head.new_zeros(spec.vocab_size, spec.hidden_size)
            tensors[f"lm_heads.{index}.weight"] = full_head.index_copy_(0, self._teacher.draft_token_ids, head / rms)
        config = {
            "model_type": "medusa",
            "architectures": ["MedusaModel"],
            "medusa_fc_bias": True,
            "hidden_size": spec.hidden_size,
            "vocab_size": spec.vocab_size,
            "num_heads": len(self.heads),
            "num_hidden_layers": 1,
        }
        return config, tensors
