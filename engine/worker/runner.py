"""Runs a model over steps."""

from collections.abc import Mapping

from torch import Tensor

from tune.engine.config import EngineConfig
from tune.engine.models.llama import Llama
from tune.engine.protocol import Chunk, EngineInfo, Sampled, Sampling, Steer, Step
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.sampler import Sampler
from tune.kernels.interface import CacheShape, Ops


class ModelRunner:
    """`hidden` starts with the rows of the latest step; under capture it is longer."""

    hidden: Tensor

    def __init__(self, config: EngineConfig, info: EngineInfo, model: Llama, ops: Ops) -> None:
        self.info = info
        self._model, self._ops = model, ops
        shape, limits = model.shape, config.scheduler
        cache_shape = CacheShape(info.num_blocks, info.block_size, shape.kv_heads, shape.head_size)
        self._caches = [ops.cache(cache_shape) for _ in model.layers]
        self._rope = ops.vector(shape.rope.table(info.max_model_len))
        max_blocks = -(-info.max_model_len // info.block_size)
        self._inputs = InputBatch(limits.max_num_batched_tokens, limits.max_num_seqs, max_blocks)
        capture = (lambda step, _: step) if config.device.enforce_eager else ops.capture
        self._forward = capture(self._run_layers, limits.max_num_batched_tokens)
        self.sampler = Sampler(ops, self._run_head, capture, limits.max_num_seqs)

    def forward(self, step: Step) -> None:
        self._forward(self._inputs.fill(step))

    def sample(self, step: Step, steers: Mapping[int, Steer]) -> Sampled:
        return self.sampler.sample(step, steers)

    def warm_up(self) -> None:
        """Takes one token down the real path, so that the first request meets no cold code or memory."""
        step = [Chunk(0, 0, [0], 1, 0, [0], Sampling(temperature=1.0))]
        self.forward(step)
        self.sample(step, {})

    def _run_layers(self, count: int) -> None:
        token_ids, batch = self._inputs.tokens(count)
        self.hidden = self._model.forward(token_ids, batch, self._caches, self._rope)

    def _run_head(self, indices: Tensor) -> Tensor:
        return self._model.logits(self._ops.take_rows(self.hidden, indices))
