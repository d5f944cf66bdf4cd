"""Runs a model over steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tune.engine.config.schema import EngineConfig
from tune.engine.models.layers.transformer import Transformer
from tune.engine.protocol import ChunkResult, EngineInfo, LogitsEdits, Step, StepResult
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.kv_cache import KvCache
from tune.engine.worker.pooler import Pooler
from tune.engine.worker.sampler import Review, Sampler
from tune.kernels.device import Program, Result
from tune.kernels.interface import Ops


def eager(step: Program[Result], *_: object) -> Program[Result]:
    """Stands in for a backend's capture."""
    return step


class Relay(Protocol):
    """Carries states from stage to stage, in the order of the steps."""

    def receive(self, states: Tensor) -> None: ...

    def send(self, states: Tensor) -> None:
        """Keeps the tensor, and does not wait."""


class ModelRunner:
    """`states` are the final hidden states and then those of `taps`. They start with the rows of the latest step.

    In a pipeline, only the last stage has them, and samples. The others pass on the residual and the taps so far.
    """

    states: list[Tensor]

    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        model: Transformer,
        ops: Ops,
        taps: Sequence[int] = (),
        review: Review | None = None,
        relay: Relay | None = None,
    ) -> None:
        self.info, self.device = info, ops.device
        self._model, self._ops, self._taps, self._relay = model, ops, taps, relay
        shape, max_tokens = model.shape, config.scheduler.max_num_batched_tokens
        capture: Callable[..., Any] = eager if config.device.enforce_eager else ops.capture
        ladder = [] if config.device.enforce_eager else ops.ladder(max_tokens)
        self._inputs = InputBatch(ops.device, config, info, ladder)
        self.kv = KvCache(shape, model.shard, info, ops, self._inputs.max_positions)
        self._pooler = Pooler(info.pooling.mode, ops.device, config.scheduler.max_num_seqs, shape.width)
        self.errors: dict[int, str] = {}  # of the latest step, by the chunk's index
        self._entering = torch.zeros(1 + len(taps), max_tokens if relay else 0, shape.width, device=ops.device.place)
        self._forward = capture(self._run_layers, max_tokens, ladder)
        if model.has_head:
            self.sampler = Sampler(ops, self._inputs.draws, self._run_head, capture, review)

    def forward(self, step: Step, least_rows: int = 0) -> None:
        with self.device.current():
            if bank := self._model.adapters:
                loads = ((index, bank.load(*chunk.adapter)) for index, chunk in enumerate(step) if chunk.adapter)
                self.errors = {index: error for index, error in loads if error}
            count, shard = self._inputs.fill(step, least_rows), self._model.shard
            if self._relay and shard.stage:
                for states in self._entering[:, :count]:
                    self._relay.receive(states)
            self.states = self._forward(count)
            if self._relay and not shard.is_last:
                x, residual, *taps = (each[:count] for each in self.states)
                for states in (residual + x, *(each.clone() for each in taps)):
                    self._relay.send(states)

    def sample(self, step: Step, steers: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        if not self._model.shard.is_last:
            return list
        with self.device.current():
            pooled = self._pooler.pool(step, self.states[0]) if any(chunk.embeds for chunk in step) else dict
            drawn = self.sampler.sample(step, steers) if self._model.has_head else None
        errors = self.errors

        def results() -> StepResult:
            sampled = drawn() if drawn else [ChunkResult([]) for _ in step]
            for index, embedding in pooled().items():
                sampled[index].embedding = embedding
            for index, error in errors.items():
                sampled[index] = ChunkResult([], error=error)
            return sampled

        return results

    def _run_layers(self, count: int) -> list[Tensor]:
        model, (token_ids, batches), entering = self._model, self._inputs.tokens(count), self._entering[:, :count]
        residual = entering[0] if model.shard.stage else model.embed(token_ids, batches[0])
        x, tapped = model.forward(residual, self.kv.contexts(batches), self._taps)
        taps = (tapped.get(layer, earlier) for layer, earlier in zip(self._taps, entering[1:], strict=True))
        self.states = [model.norm(x, residual), *taps] if model.shard.is_last else [x, residual, *taps]
        return self.states

    def _run_head(self, indices: Tensor) -> Tensor:
        return self._model.logits(self._ops.take_rows(self.states[0], indices))
