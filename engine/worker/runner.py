"""Runs a model over steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from tune.engine.config import EngineConfig
from tune.engine.models.dimensions import Dimensions
from tune.engine.models.llama import Llama
from tune.engine.protocol import EngineInfo, Sampled, Steer, Step
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.sampler import Review, Sampler
from tune.kernels.device import Program, Result
from tune.kernels.interface import CacheShape, Ops


def caches_for(model: Dimensions, info: EngineInfo, ops: Ops) -> list[Any]:
    shape = CacheShape(info.num_blocks + 1, info.block_size, model.kv_heads, model.head_size)  # one is for padding
    return [ops.cache(shape) for _ in range(model.layers)]


def eager(step: Program[Result], *_: object) -> Program[Result]:
    """Stands in for a backend's capture."""
    return step


class ModelRunner:
    """`states` are the final hidden states and then those of `taps`. They start with the rows of the latest step."""

    states: list[Tensor]

    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        model: Llama,
        ops: Ops,
        taps: Sequence[int] = (),
        review: Review | None = None,
    ) -> None:
        self.info, self.device = info, ops.device
        self._model, self._ops, self._taps = model, ops, taps
        shape, max_tokens = model.shape, config.scheduler.max_num_batched_tokens
        capture: Callable[..., Any] = eager if config.device.enforce_eager else ops.capture
        ladder = [] if config.device.enforce_eager else ops.ladder(max_tokens)
        self._inputs = InputBatch(ops.device, config, info, ladder)
        self._caches = caches_for(shape, info, ops)
        self._rope = ops.vector(shape.rope.table(self._inputs.max_positions))
        self._forward = capture(self._run_layers, max_tokens, ladder)
        self.sampler = Sampler(ops, self._inputs.draws, self._run_head, capture, review)

    def forward(self, step: Step) -> None:
        with self.device.current():
            self.states = self._forward(self._inputs.fill(step))

    def sample(self, step: Step, steers: Mapping[int, Steer]) -> Callable[[], Sampled]:
        with self.device.current():
            return self.sampler.sample(step, steers)

    def _run_layers(self, count: int) -> list[Tensor]:
        token_ids, batch = self._inputs.tokens(count)
        self.states = self._model.forward(token_ids, batch, self._caches, self._rope, self._taps)
        return self.states

    def _run_head(self, indices: Tensor) -> Tensor:
        return self._model.logits(self._ops.take_rows(self.states[0], indices))
