"""The static buffers that a captured step reads, and how a step fills them."""

import numpy as np
import torch
from torch import Tensor

from tune.engine.protocol import Sampling, Step
from tune.kernels.interface import SamplingBatch, TokenBatch
from tune.kernels.noise import noise_key


class InputBatch:
    def __init__(self, max_tokens: int, max_requests: int, max_blocks: int) -> None:
        self._token_ids = np.zeros(max_tokens, np.int32)
        self._positions = np.zeros(max_tokens, np.int32)
        self._table_rows = np.zeros(max_tokens, np.int32)
        self._block_tables = np.zeros((max_requests, max_blocks), np.int32)
        self._sampling_of_row = [Sampling()] * max_requests
        self._logit_indices = np.zeros(max_requests, np.int32)
        self._temperature = np.zeros(max_requests, np.float32)
        self._top_k = np.zeros(max_requests, np.int32)
        self._top_p = np.ones(max_requests, np.float32)
        self._noise_keys = np.zeros(max_requests, np.int64)

    def fill_tokens(self, step: Step) -> int:
        """Writes the inputs of the forward pass and returns the number of tokens."""
        token_ids: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for chunk in step:
            if chunk.sampling is not None:
                self._sampling_of_row[chunk.row] = chunk.sampling
            if blocks := chunk.new_block_ids:
                self._block_tables[chunk.row, chunk.first_new_block : chunk.first_new_block + len(blocks)] = blocks
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            rows += [chunk.row] * len(chunk.token_ids)
        count = len(token_ids)
        self._token_ids[:count], self._positions[:count], self._table_rows[:count] = token_ids, positions, rows
        return count

    def fill_sampling(self, step: Step) -> int:
        """Writes the inputs of the sampler and returns the number of tokens to draw."""
        count = first = 0
        for chunk in step:
            sampling, length = self._sampling_of_row[chunk.row], len(chunk.token_ids)
            for offset in range(length - chunk.num_logits, length):
                self._logit_indices[count] = first + offset
                self._temperature[count] = sampling.temperature
                if sampling.temperature:
                    self._top_k[count], self._top_p[count] = sampling.top_k, sampling.top_p
                    self._noise_keys[count] = noise_key(sampling.seed, sampling.choice, chunk.start + offset + 1)
                count += 1
            first += length
        return count

    def tokens(self, count: int) -> tuple[Tensor, TokenBatch]:
        token_ids, positions, rows = (
            torch.from_numpy(array[:count]) for array in (self._token_ids, self._positions, self._table_rows)
        )
        return token_ids, TokenBatch(positions, rows, torch.from_numpy(self._block_tables))

    def sampling(self, count: int) -> tuple[Tensor, SamplingBatch]:
        arrays = (self._logit_indices, self._temperature, self._top_k, self._top_p, self._noise_keys)
        indices, *settings = (torch.from_numpy(array[:count]) for array in arrays)
        return indices, SamplingBatch(*settings)
