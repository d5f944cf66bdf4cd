"""The static buffers that the forward pass reads, and how a step fills them."""

import numpy as np
import torch
from torch import Tensor

from tune.engine.protocol import Step
from tune.kernels.interface import TokenBatch


class InputBatch:
    def __init__(self, max_tokens: int, max_requests: int, max_blocks: int) -> None:
        self._token_ids = np.zeros(max_tokens, np.int32)
        self._positions = np.zeros(max_tokens, np.int32)
        self._table_rows = np.zeros(max_tokens, np.int32)
        self._block_tables = np.zeros((max_requests, max_blocks), np.int32)

    def fill(self, step: Step) -> int:
        """Returns the number of tokens."""
        token_ids: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for chunk in step:
            if blocks := chunk.new_block_ids:
                self._block_tables[chunk.row, chunk.first_new_block : chunk.first_new_block + len(blocks)] = blocks
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            rows += [chunk.row] * len(chunk.token_ids)
        count = len(token_ids)
        self._token_ids[:count], self._positions[:count], self._table_rows[:count] = token_ids, positions, rows
        return count

    def tokens(self, count: int) -> tuple[Tensor, TokenBatch]:
        token_ids, positions, rows = (
            torch.from_numpy(array[:count]) for array in (self._token_ids, self._positions, self._table_rows)
        )
        return token_ids, TokenBatch(positions, rows, torch.from_numpy(self._block_tables))
