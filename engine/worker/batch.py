"""The static buffers that the forward pass reads, and how a step fills them."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune.engine.config.schema import EngineConfig
from tune.engine.protocol import LAST_DRAWN, EngineInfo, Step
from tune.engine.worker.sampling_batch import Draws
from tune.engine.worker.upload import ALIGNMENT, Upload
from tune.kernels.device import Device
from tune.kernels.interface import MAX_PADDING, TokenBatch


def padded(count: int, ladder: Sequence[int]) -> int:
    """Returns the first size on the ladder that holds `count` rows; or beyond the ladder, `count`."""
    rung = bisect.bisect_left(ladder, count)
    return ladder[rung] if rung < len(ladder) else count


class InputBatch:
    """A step is one upload. The block tables stay on the device, and get only their new entries.

    Padding is one more request. It has the last row of the tables, in which every entry is a spare block:
    the one after those that the core knows of.
    """

    def __init__(
        self, device: Device, config: EngineConfig, info: EngineInfo, ladder: Sequence[int] = (), lead: int = 1
    ) -> None:
        """A draw is for the position that lies `lead` after its token's."""
        max_tokens, max_requests = config.scheduler.max_num_batched_tokens, config.scheduler.max_num_seqs
        self.max_positions = max(info.max_model_len, MAX_PADDING)
        max_blocks, spare_block = -(-self.max_positions // info.block_size), info.num_blocks
        self._ladder, self._lead, self._padding_row, self._max_blocks = ladder, lead, max_requests, max_blocks
        entry_words = 2 * max_requests * max_blocks * info.groups.count
        own_bytes = 4 * (4 * max_tokens + max_requests + 1 + entry_words) + 6 * ALIGNMENT
        upload = self._upload = Upload(device, own_bytes + Draws.upload_bytes(config.max_draws))
        self._token_ids, self._positions, self._table_rows = (upload.take(torch.int32, max_tokens) for _ in range(3))
        self._rope_rows = upload.take(torch.int32, max_tokens) if info.short_rope_len else None
        self.draws = Draws(upload, device, max_requests, config.max_draws)
        self._adapter_slots = upload.take(torch.int32, max_requests + 1)
        self._adapter_slots.host[:] = -1
        self._new_entries = upload.take(torch.int32, entry_words)  # pairs of a place in the tables and a block
        # Each group's table starts on an aligned address.
        self._table_words = -(-(max_requests + 1) * max_blocks // ALIGNMENT) * ALIGNMENT
        self._entries = torch.full(
            (info.groups.count, self._table_words), spare_block, dtype=torch.int32, device=device.place
        )
        self._tables = [each[: (max_requests + 1) * max_blocks].view(-1, max_blocks) for each in self._entries]

    def fill(self, step: Step, least: int = 0) -> int:
        """Returns the number of tokens, with padding to at least so many."""
        token_ids, positions, rows, drawing, places, blocks = (list[int]() for _ in range(6))
        for chunk in step:
            if chunk.sampling is not None:
                self.draws.admit(chunk.row, chunk.sampling)
                self._adapter_slots.host[chunk.row] = chunk.adapter[0] if chunk.adapter else -1
            if chunk.new_block_ids:
                first, groups = chunk.row * self._max_blocks, len(self._tables)
                entries = range(chunk.first_new_block, chunk.first_new_block + len(chunk.new_block_ids))
                places += [entry % groups * self._table_words + first + entry // groups for entry in entries]
                blocks += chunk.new_block_ids
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            rows += [chunk.row] * len(chunk.token_ids)
            drawing += range(len(rows) - chunk.num_logits, len(rows))
        count = padded(max(len(rows), least), self._ladder)
        padding = count - len(rows)
        self._token_ids.host[:count] = token_ids + [0] * padding
        self._positions.host[:count] = [*positions, *(range(padding) if padding < MAX_PADDING else [0] * padding)]
        self._table_rows.host[:count] = rows + [self._padding_row] * padding
        if self._rope_rows:
            self._fill_rope_rows(self._rope_rows.host, step, count)
        indices = np.array(drawing, np.intp)
        self.draws.fill(indices, self._table_rows.host[indices], self._positions.host[indices] + self._lead)
        self._send(places, blocks)
        if LAST_DRAWN in token_ids:
            ids = self._token_ids.device[:count]
            torch.where(ids == LAST_DRAWN, self.draws.last_drawn(self._table_rows.device[:count]), ids, out=ids)
        return count

    def tokens(self, count: int) -> tuple[Tensor, list[TokenBatch]]:
        """Returns their ids, and a batch for each cache group."""
        token_ids, positions, rows = (
            each.device[:count] for each in (self._token_ids, self._positions, self._table_rows)
        )
        rope_rows = self._rope_rows.device[:count] if self._rope_rows else None
        slots = self._adapter_slots.device
        first = TokenBatch(positions, rows, self._tables[0], {}, slots, self._padding_row, rope_rows)
        return token_ids, [replace(first, block_tables=tables) for tables in self._tables]

    def _fill_rope_rows(self, rope_rows: NDArray[np.int32], step: Step, count: int) -> None:
        """In the table, the rows for short sequences follow those of all positions."""
        rope_rows[:count] = self._positions.host[:count]
        first = 0
        for chunk in step:
            end = first + len(chunk.token_ids)
            if chunk.has_short_rope:
                rope_rows[first:end] += self.max_positions
            first = end

    def _send(self, places: list[int], blocks: list[int]) -> None:
        entries, words = self._new_entries, 2 * len(blocks)
        if blocks:
            entries.host[:words] = places + blocks
        self._upload.send(spare_bytes=entries.host[words:].nbytes)
        if blocks:
            self._entries.view(-1)[entries.device[: len(blocks)]] = entries.device[len(blocks) : words]
