"""The workers' half of speculative decoding: runs a draft model or heads beside the target."""

import itertools

import numpy as np
import torch
from torch import Tensor

from tune.engine.config.schema import EngineConfig
from tune.engine.models.drafts.interface import Heads
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.protocol import EngineInfo
from tune.engine.steps import Step, StepResult
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.kv_cache import KvCache
from tune.engine.worker.runner import ModelRunner, eager
from tune.engine.worker.sampler import Review, Sampler
from tune.engine.worker.stash import Stash
from tune.kernels.interface import Ops


class ModelDrafter:
    """A Drafter that runs a small model. Its rounds are queued one behind another before any is waited for."""

    depth = 1 << 30  # each draft continues from the one before, so there is no limit

    def __init__(self, runner: ModelRunner, context_len: int) -> None:
        self.context_len = context_len
        self._runner = runner

    def follow(self, step: Step, sources: list[int]) -> None:
        """Does nothing, since a draft model needs none of the target's states."""

    def draft(self, rounds: list[Step]) -> list[StepResult]:
        waits = []
        for step in rounds:
            self._runner.forward(step)
            waits.append(self._runner.sample(step, {}))
        return [wait() for wait in waits]


class HeadsDrafter:
    """A Drafter that runs heads. They are only a few ops, so they are not captured.

    Their cache goes by the target's block ids. It lags behind, so it repeats the target's copies in its own time.
    """

    context_len = 0
    _logits: Tensor

    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        heads: Heads,
        stash: Stash,
        hidden_size: int,
        ops: Ops,
        review: Review | None,
    ) -> None:
        self.depth = heads.depth
        self.kv_cache = KvCache(heads, info, ops)
        self._heads = heads
        self._stash = stash
        self._state_blocks = info.groups.state.blocks if info.groups.state else 0
        self._device = ops.device
        self._inputs = InputBatch(ops.device, config, info, sample_lead=2)  # its tokens are already one ahead
        # By row: the state at the last committed position, and the one that the next round of drafts starts from.
        self._committed = torch.zeros(config.scheduler.max_num_seqs, hidden_size, device=ops.device.place)
        self._drafted = torch.zeros_like(self._committed)
        self._sampler = Sampler(ops, self._inputs.sampling, None, lambda _: self._logits, eager, review)

    def follow(self, step: Step, sources: list[int]) -> None:
        with self._device.current():
            self._copy_blocks(step)
            count = self._inputs.fill(step)
            if not count:
                return
            ends = itertools.accumulate(len(chunk.token_ids) for chunk in step.chunks if chunk.token_ids)
            indices = self._device.send(np.array([*sources, *(end - 1 for end in ends)], np.int32))
            last_of_chunks = indices[count:]
            states = self._heads.from_target(self._stash.take(indices[:count]))
            token_ids, rows, inputs = self._tokens(count)
            self._heads.write_cache(token_ids, states, inputs)
            self._committed[rows.index_select(0, last_of_chunks)] = states.index_select(0, last_of_chunks)

    def draft(self, rounds: list[Step]) -> list[StepResult]:
        waits = []
        with self._device.current():
            for draft_index, step in enumerate(rounds):
                count = self._inputs.fill(step)
                token_ids, rows, inputs = self._tokens(count)
                states = (self._drafted if draft_index else self._committed).index_select(0, rows)
                states, self._logits = self._heads.guess(draft_index, token_ids, states, inputs)
                self._drafted[rows] = states
                waits.append(self._sampler.sample(step, {}))
        return [wait() for wait in waits]

    def _copy_blocks(self, step: Step) -> None:
        """Of a snapshot's blocks, only those after the recurrent state's hold positions."""
        updates = [chunk.state for chunk in step.chunks if chunk.state]
        sources = [block for update in updates for block in update.sources[self._state_blocks :]]
        destinations = [block for update in updates for block in update.destinations[self._state_blocks :]]
        if sources:
            self.kv_cache.copy_blocks(sources, destinations)

    def _tokens(self, count: int) -> tuple[Tensor, Tensor, list[LayerInputs]]:
        """Returns the tokens' ids, their requests' rows, and each layer's inputs."""
        token_ids, batches = self._inputs.tokens(count)
        return token_ids, batches[0].table_rows, self.kv_cache.layer_inputs(batches)
