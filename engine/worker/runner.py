"""Runs a model over steps."""

from collections.abc import Callable, Mapping

from torch import Tensor

from tune.engine.config import EngineConfig
from tune.engine.models.llama import Llama
from tune.engine.protocol import EngineInfo, Sampled, Steer, Step
from tune.engine.worker.batch import InputBatch
from tune.engine.worker.sampler import Sampler
from tune.kernels.interface import MAX_PADDING, CacheShape, Ops


class ModelRunner:
    """`hidden` starts with the rows of the latest step; under capture it is longer."""

    hidden: Tensor

    def __init__(self, config: EngineConfig, info: EngineInfo, model: Llama, ops: Ops) -> None:
        self.info, self.device = info, ops.device
        self._model, self._ops = model, ops
        shape, max_tokens = model.shape, config.scheduler.max_num_batched_tokens
        # Padding writes to one more block, of which the core knows nothing.
        cache_shape = CacheShape(info.num_blocks + 1, info.block_size, shape.kv_heads, shape.head_size)
        self._caches = [ops.cache(cache_shape) for _ in model.layers]
        positions = max(info.max_model_len, MAX_PADDING)
        self._rope = ops.vector(shape.rope.table(positions))
        capture: Callable[..., Callable[[int], Tensor]] = ops.capture
        ladder = ops.ladder(max_tokens)
        if config.device.enforce_eager:
            capture, ladder = lambda step, *_: step, []
        max_requests, max_blocks = config.scheduler.max_num_seqs, -(-positions // info.block_size)
        self._inputs = InputBatch(ops.device, max_tokens, max_requests, max_blocks, info.num_blocks, ladder)
        self._forward = capture(self._run_layers, max_tokens, ladder)
        self.sampler = Sampler(ops, self._inputs.draws, self._run_head, capture)

    def forward(self, step: Step) -> None:
        with self.device.current():
            self.hidden = self._forward(self._inputs.fill(step))

    def sample(self, step: Step, steers: Mapping[int, Steer]) -> Callable[[], Sampled]:
        with self.device.current():
            return self.sampler.sample(step, steers)

    def _run_layers(self, count: int) -> Tensor:
        token_ids, batch = self._inputs.tokens(count)
        self.hidden = self._model.forward(token_ids, batch, self._caches, self._rope)
        return self.hidden

    def _run_head(self, indices: Tensor) -> Tensor:
        return self._model.logits(self._ops.take_rows(self.hidden, indices))
