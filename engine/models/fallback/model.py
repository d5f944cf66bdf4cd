"""The `Model` whose layers are transformers' modules, and whose attention is the backend's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tune.engine.errors import EngineError
from tune.engine.kv_cache.spec import LayerCache
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.spec.fallback import AttentionCall, FallbackSpec
from tune.engine.models.spec.rope import Rope
from tune.engine.models.spec.shard import Shard
from tune.engine.models.tracing.modules import SplitModel, route_attention
from tune.kernels.interface import AttentionParams, Ops, TokenBatch


class FallbackModel:
    """A whole model on one worker. It implements `Model`, but runs torch's own ops, so it cannot be captured.

    `forward` does all from the embedding to the final norm. Its nth call of attention uses the nth layer's cache.
    """

    has_head = True

    def __init__(self, modules: Any, spec: FallbackSpec, ops: Ops, cache_dtype: str, threads: int) -> None:
        self.modules = modules
        self.spec = spec
        self.shard = Shard()
        self.hidden_size = spec.hidden_size
        self.layer_range = range(spec.num_layers)
        self._ops = ops
        self._cache_dtype = cache_dtype
        self._threads = threads
        self._split = SplitModel(modules)
        self._calls_to_come: list[tuple[AttentionCall, LayerInputs]] = []  # in the forward pass that is under way
        route_attention(modules, self._attend)

    def cache_specs(self) -> list[LayerCache]:
        return self.spec.cache_specs(self._cache_dtype, self.shard)

    def ropes(self) -> list[Rope | None]:
        return self.spec.ropes

    def embed(self, token_ids: Tensor, batch: TokenBatch, token_types: Tensor | None = None) -> Tensor:
        """The modules keep their residual to themselves, so this one has no columns."""
        return torch.empty(len(token_ids), 0, device=token_ids.device)

    def forward(
        self, residual: Tensor, inputs: Sequence[LayerInputs], taps: Sequence[int] = (), token_ids: Tensor | None = None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        assert token_ids is not None
        self._calls_to_come = list(zip(self.spec.trace.calls, inputs, strict=True))
        with self.using_threads():
            hidden = self._split.hidden_states(token_ids, inputs[0].batch.positions)
        if self._calls_to_come:
            raise EngineError("the model has called attention less often than in its trace")
        return hidden.to(self._ops.activation_dtype).contiguous(), {}

    def final_norm(self, x: Tensor, residual: Tensor) -> Tensor:
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        with self.using_threads():
            return self._split.logits(hidden.to(self._ops.dtype)).float().contiguous()

    def project(self, pooled: Tensor) -> Tensor:
        return pooled

    @contextlib.contextmanager
    def using_threads(self) -> Iterator[None]:
        """Beside the native kernels, torch is otherwise held to one thread."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: object, options: Mapping[str, Any]) -> Tensor:
        """The `AttentionHandler`. The modules have already applied their rope, and the trace has read the mask."""
        if not self._calls_to_come:
            raise EngineError("the model has called attention more often than in its trace")
        ops = self._ops
        call, inputs = self._calls_to_come.pop(0)
        heads = [functional.pad(each[0], (0, call.head_size - each.shape[3])) for each in (query, key, value)]
        qkv = torch.cat(heads).transpose(0, 1).flatten(1).to(ops.activation_dtype).contiguous()
        sinks = options.get("s_aux")
        params = AttentionParams(
            window=call.window,
            cap=options.get("softcap") or 0.0,
            sinks=None if sinks is None else sinks.float().flatten(),
        )
        scale = options.get("scaling") or call.key_size**-0.5
        queries = ops.rope_and_cache(qkv, None, inputs.cache, inputs.batch)
        mixed = ops.attention(queries, inputs.cache, inputs.batch, float(scale), params)
        return mixed.view(1, -1, call.heads, call.head_size)[..., : call.value_size].to(value.dtype).contiguous()
