"""Runs a draft model or heads beside the target."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tune.engine.config import EngineConfig
from tune.engine.models.llama import Llama, LlamaShape
from tune.engine.protocol import Sampled, Step
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.runner import ModelRunner, caches_for, eager
from tune.engine.worker.sampler import Review, Sampler
from tune.kernels.interface import Ops, TokenBatch


class ModelDrafter:
    """The rounds are queued one behind another, and only the last is waited for."""

    depth = 1 << 30

    def __init__(self, runner: ModelRunner, context_len: int) -> None:
        self._runner, self.context_len = runner, context_len

    def follow(self, step: Step, sources: list[int]) -> None:
        """It needs none of the target's states."""

    def draft(self, rounds: list[Step]) -> list[Sampled]:
        results = []
        for step in rounds:
            self._runner.forward(step)
            results.append(self._runner.sample(step, {}))
        return [result() for result in results]


class Heads(Protocol):
    """A model over the target's states. Its own are float32 rows of the target's width."""

    @property
    def shape(self) -> LlamaShape | None:
        """Of its layers, if it has a KV cache."""

    @property
    def depth(self) -> int: ...

    def read(self, target_states: Sequence[Tensor]) -> Tensor:
        """Turns the target's states into its own."""

    def remember(
        self, token_ids: Tensor, states: Tensor, batch: TokenBatch, caches: Sequence[Any], rope: Tensor
    ) -> None:
        """Fills its cache for positions whose next token is known."""

    def guess(
        self, round: int, token_ids: Tensor, states: Tensor, batch: TokenBatch, caches: Sequence[Any], rope: Tensor, /
    ) -> tuple[Tensor, Tensor]:
        """Returns the states for the next round, and logits."""


class HeadsDrafter:
    """Heads are a few ops, so they run one by one."""

    context_len = 0
    _logits: Tensor

    def __init__(
        self, config: EngineConfig, heads: Heads, target: ModelRunner, model: Llama, ops: Ops, review: Review | None
    ) -> None:
        self.depth, width, shard = heads.depth, model.shape.width, model.shard.of_draft
        self._heads, self._target, self._device = heads, target, ops.device
        self._inputs = InputBatch(ops.device, config, target.info, lead=2)  # its tokens are already one ahead
        self.caches = caches_for(shard.dimensions(heads.shape), target.info, ops) if heads.shape else []
        self._rope = ops.vector(heads.shape.rope.table(self._inputs.max_positions) if heads.shape else torch.empty(0))
        # By row: the state at the last position that stands, and the one that the next round starts from.
        self._settled, self._ahead = torch.zeros(2, config.scheduler.max_num_seqs, width, device=ops.device.place)
        self._sampler = Sampler(ops, self._inputs.draws, lambda _: self._logits, eager, review)

    def follow(self, step: Step, sources: list[int]) -> None:
        with self._device.current():
            if not (count := self._inputs.fill(step)):
                return
            ends = itertools.accumulate(len(chunk.token_ids) for chunk in step if chunk.token_ids)
            places = self._device.send(np.array([*sources, *(end - 1 for end in ends)], np.int32))
            states = self._heads.read([each.index_select(0, places[:count]) for each in self._target.states])
            token_ids, batch = self._inputs.tokens(count)
            self._heads.remember(token_ids, states, batch, self.caches, self._rope)
            self._settled[batch.table_rows.index_select(0, places[count:])] = states.index_select(0, places[count:])

    def draft(self, rounds: list[Step]) -> list[Sampled]:
        results = []
        with self._device.current():
            for number, step in enumerate(rounds):
                token_ids, batch = self._inputs.tokens(self._inputs.fill(step))
                states = (self._ahead if number else self._settled).index_select(0, batch.table_rows)
                states, self._logits = self._heads.guess(number, token_ids, states, batch, self.caches, self._rope)
                self._ahead[batch.table_rows] = states
                results.append(self._sampler.sample(step, {}))
        return [result() for result in results]
