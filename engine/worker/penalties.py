"""Repetition, frequency and presence penalties, which a worker applies with no word from the core after admission.

The device keeps each penalised request's tokens by position, and a kernel counts them before every sample. A step's
tokens are copied there from its inputs, so those of rejected drafts are simply overwritten later.
"""

import numpy as np
import torch

from tune.engine.protocol import EngineInfo
from tune.engine.steps import Penalties, Step
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.sampling_batch import SamplingBuffers
from tune.engine.worker.upload import send_together
from tune.kernels.device import Device
from tune.kernels.interface import MAX_PADDING, PenaltyBatch


class TokenHistory:
    """The penalties and the tokens so far of each row that has penalties."""

    def __init__(self, device: Device, info: EngineInfo, max_requests: int) -> None:
        self._device = device
        num_rows = max_requests + 1  # the last is that of padding
        self._token_ids = device.reserve((num_rows, max(info.max_model_len, MAX_PADDING)), torch.int32)
        self._is_penalised = np.zeros(num_rows, np.bool_)
        self._prompt_lens = np.zeros(num_rows, np.int32)
        self._strengths = np.zeros((num_rows, 3), np.float32)

    def follow(self, step: Step, inputs: InputBatch, count: int) -> None:
        """Takes in a step that `inputs` holds as `count` tokens."""
        for chunk in step.chunks:
            if chunk.sampling is not None:
                self._admit(chunk.row, chunk.penalties)
        if self._is_penalised[inputs.rows(count)].any():
            token_ids, (batch, *_) = inputs.tokens(count)
            self._token_ids[batch.table_rows, batch.positions] = token_ids

    def penalties_for(self, samples: SamplingBuffers) -> PenaltyBatch | None:
        """Uploads what the step's samples need, or returns None if none has penalties."""
        indices = np.flatnonzero(self._is_penalised[samples.rows]).astype(np.int32)
        if not len(indices):
            return None
        rows = samples.rows[indices]
        columns = (indices, rows, self._prompt_lens[rows], samples.positions[indices], self._strengths[rows])
        logit_rows, history_of, prompt_lens, lengths, strengths = send_together(
            self._device, *([column.tobytes()] for column in columns)
        )
        return PenaltyBatch(
            rows=logit_rows,
            histories=self._token_ids,
            history_of=history_of,
            prompt_lens=prompt_lens,
            lengths=lengths,
            strengths=strengths.view(torch.float32).view(-1, 3),
        )

    def _admit(self, row: int, penalties: Penalties | None) -> None:
        self._is_penalised[row] = penalties is not None
        if penalties is None:
            return
        self._prompt_lens[row] = penalties.prompt_len
        self._strengths[row] = (penalties.repetition, penalties.frequency, penalties.presence)
        if cached := penalties.cached_token_ids:
            self._device.send(np.array(cached, np.int32), self._token_ids[row, : len(cached)])
