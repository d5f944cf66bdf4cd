"""Runs a draft model or heads beside the target."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tune.engine.config.schema import EngineConfig
from tune.engine.models.layers.blocks import Context
from tune.engine.models.layers.transformer import Transformer
from tune.engine.models.spec.architecture import Architecture
from tune.engine.protocol import Step, StepResult
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.kv_cache import KvCache
from tune.engine.worker.runner import ModelRunner, eager
from tune.engine.worker.sampler import Review, Sampler
from tune.kernels.interface import Ops


class ModelDrafter:
    """The rounds are queued one behind another, and only the last is waited for."""

    depth = 1 << 30

    def __init__(self, runner: ModelRunner, context_len: int) -> None:
        self._runner, self.context_len = runner, context_len

    def follow(self, step: Step, sources: list[int]) -> None:
        """It needs none of the target's states."""

    def draft(self, rounds: list[Step]) -> list[StepResult]:
        results = []
        for step in rounds:
            self._runner.forward(step)
            results.append(self._runner.sample(step, {}))
        return [result() for result in results]


class Heads(Protocol):
    """A model over the target's states. Its own are float32 rows of the target's width."""

    @property
    def shape(self) -> Architecture | None:
        """Of its layers, if it has a KV cache."""

    @property
    def depth(self) -> int: ...

    def read(self, target_states: Sequence[Tensor]) -> Tensor:
        """Turns the target's states into its own."""

    def remember(self, token_ids: Tensor, states: Tensor, contexts: Sequence[Context]) -> None:
        """Fills its cache for positions whose next token is known."""

    def guess(
        self, round: int, token_ids: Tensor, states: Tensor, contexts: Sequence[Context], /
    ) -> tuple[Tensor, Tensor]:
        """Returns the states for the next round, and logits."""


class HeadsDrafter:
    """Heads are a few ops, so they run one by one."""

    context_len = 0
    _logits: Tensor

    def __init__(
        self,
        config: EngineConfig,
        heads: Heads,
        target: ModelRunner,
        model: Transformer,
        ops: Ops,
        review: Review | None,
    ) -> None:
        self.depth, width, shard = heads.depth, model.shape.width, model.shard.of_draft
        self._heads, self._target, self._device = heads, target, ops.device
        self._inputs = InputBatch(ops.device, config, target.info, lead=2)  # its tokens are already one ahead
        self.kv = heads.shape and KvCache(heads.shape, shard, target.info, ops, self._inputs.max_positions)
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
            token_ids, rows, contexts = self._tokens(count)
            self._heads.remember(token_ids, states, contexts)
            self._settled[rows.index_select(0, places[count:])] = states.index_select(0, places[count:])

    def draft(self, rounds: list[Step]) -> list[StepResult]:
        results = []
        with self._device.current():
            for number, step in enumerate(rounds):
                token_ids, rows, contexts = self._tokens(self._inputs.fill(step))
                states = (self._ahead if number else self._settled).index_select(0, rows)
                states, self._logits = self._heads.guess(number, token_ids, states, contexts)
                self._ahead[rows] = states
                results.append(self._sampler.sample(step, {}))
        return [result() for result in results]

    def _tokens(self, count: int) -> tuple[Tensor, Tensor, list[Context]]:
        token_ids, batches = self._inputs.tokens(count)
        return token_ids, batches[0].table_rows, self.kv.contexts(batches) if self.kv else []
