"""Self-attention over the paged KV cache."""

import torch
from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import Linear, RowParallelLinear, rows_of
from tune.engine.models.layers.norm import load_gains
from tune.engine.models.spec.layer import AttentionSpec
from tune.kernels.interface import AttentionParams, HeadNorm


class SelfAttention:
    """The mixer that an AttentionSpec describes. Each rank has some heads. Only EAGLE-3 has another `input_size`."""

    def __init__(self, build: BuildContext, spec: AttentionSpec, name: str, input_size: int | None = None) -> None:
        ops = self._ops = build.ops
        own_heads, own_kv_heads = build.shard.heads(spec.heads, spec.kv_heads)
        own_queries = rows_of(own_heads, spec.head_size)
        own_keys = rows_of(own_kv_heads, spec.head_size)
        query_size = spec.heads * spec.head_size
        key_size = spec.kv_heads * spec.head_size
        q, k, v = (f"{name}.{part}_proj" for part in "qkv")
        self._qkv = Linear(
            build,
            input_size or build.hidden_size,
            {q: query_size, k: key_size, v: key_size},
            bias=spec.qkv_bias,
            own_outputs={q: own_queries, k: own_keys, v: own_keys},
        )
        self._output = RowParallelLinear(
            build, f"{name}.o_proj", query_size, bias=spec.output_bias, own_inputs=own_queries
        )
        self._qk_norm = None
        if spec.qk_norm:
            gains = [load_gains(build, spec.qk_norm, f"{name}.{part}_norm", spec.head_size) for part in "qk"]
            self._qk_norm = HeadNorm(gains=ops.vector(torch.stack(gains)), eps=spec.qk_norm.eps)
        slopes = ops.vector(_alibi_slopes(spec.heads)[rows_of(own_heads)]) if spec.alibi else None
        self._params = AttentionParams(window=spec.window, cap=spec.score_cap, slopes=slopes, is_causal=spec.is_causal)
        self._scale = spec.scale or spec.head_size**-0.5

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        queries = self.write_cache(x, inputs)
        mixed = self._ops.attention(queries, inputs.cache, inputs.batch, self._scale, self._params)
        return self._output(mixed, inputs.batch)

    def write_cache(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """Caches the tokens' keys and values, and returns their queries."""
        qkv = self._qkv(x, inputs.batch)
        return self._ops.rope_and_cache(qkv, inputs.rope, inputs.cache, inputs.batch, self._qk_norm)


def _alibi_slopes(heads: int) -> Tensor:
    """The slopes fall geometrically over a power of two of heads. Further heads lie between those."""
    power_of_two = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, power_of_two + 1), torch.arange(heads - power_of_two) + 0.5])
    return 2 ** (-8 * steps / power_of_two)
