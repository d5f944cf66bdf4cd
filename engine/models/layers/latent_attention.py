"""Multi-head latent attention, in its absorbed form.

A head's key is K c and its value V c, for the cached latent c. Neither is ever computed. Since q · K c = Kᵀ q · c, the
query is taken to the latent's space instead. Attention then mixes the latents themselves, and V is applied to that mix.
"""

from torch import Tensor

from tune.engine.models.layers.attention import pairs_of
from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import Linear, RowParallelLinear, rows_of
from tune.engine.models.layers.norm import HeadsNorm, load_gains
from tune.engine.models.spec.attention import LatentAttentionSpec


class LatentAttention:
    """The mixer that a LatentAttentionSpec describes. Each rank has some heads, and all of the latent."""

    def __init__(self, build: BuildContext, spec: LatentAttentionSpec, name: str) -> None:
        ops = self._ops = build.ops
        self._spec = spec
        own = build.shard.columns(spec.heads)
        head_size = spec.key_size + spec.rotated_size

        def norm(module: str, size: int) -> HeadsNorm:
            return HeadsNorm(build, load_gains(build, spec.norm, f"{name}.{module}", size)[None], spec.norm.eps)

        to_latents = {f"{name}.kv_a_proj": spec.latent_size + spec.rotated_size}
        self._to_latents = Linear(build, build.hidden_size, to_latents, bias=spec.bias)
        self._latent_norm = norm("kv_a_layernorm", spec.latent_size)
        self._bottleneck = None
        if spec.query_rank:
            narrow = Linear(build, build.hidden_size, {f"{name}.q_a_proj": spec.query_rank}, bias=spec.bias)
            self._bottleneck = (narrow, norm("q_a_layernorm", spec.query_rank))
        queries = f"{name}.q_b_proj" if spec.query_rank else f"{name}.q_proj"
        self._to_queries = Linear(
            build,
            spec.query_rank or build.hidden_size,
            {queries: spec.heads * head_size},
            own_outputs={queries: rows_of(own, head_size)},
        )
        rows = spec.key_size + spec.value_size
        from_latent = build.weights.take(f"{name}.kv_b_proj.weight", spec.heads * rows, spec.latent_size)
        keys, values = from_latent.unflatten(0, (-1, rows))[rows_of(own)].split([spec.key_size, spec.value_size], 1)
        self._absorb = ops.stack(len(own), lambda head: [keys[head].T])
        self._expand = ops.stack(len(own), lambda head: [values[head]])
        own_values = rows_of(own, spec.value_size)
        self._output = RowParallelLinear(
            build, f"{name}.o_proj", spec.heads * spec.value_size, bias=spec.bias, own_inputs=own_values
        )

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        ops = self._ops
        spec = self._spec
        self.write_cache(x, inputs)
        if self._bottleneck:
            narrow, norm = self._bottleneck
            x = narrow(x, inputs.batch)
            norm(x)
        heads = self._to_queries(x, inputs.batch).unflatten(1, (-1, spec.key_size + spec.rotated_size))
        plain, rotated = heads.split([spec.key_size, spec.rotated_size], 2)
        self._rotate(rotated, inputs)
        absorbed = ops.linear_by_head(plain, self._absorb).unflatten(1, (-1, spec.latent_size))
        mixed = ops.latent_attention(absorbed, rotated, inputs.cache, inputs.batch, spec.scale)
        values = ops.linear_by_head(mixed.unflatten(1, (-1, spec.latent_size)), self._expand)
        return self._output(values, inputs.batch)

    def write_cache(self, x: Tensor, inputs: LayerInputs) -> None:
        """Caches the tokens' latents and rotated keys."""
        latents = self._to_latents(x, inputs.batch)
        self._latent_norm(latents)
        self._rotate(latents[:, None, self._spec.latent_size :], inputs)
        self._ops.cache_latents(latents, inputs.cache, inputs.batch)

    def _rotate(self, heads: Tensor, inputs: LayerInputs) -> None:
        assert inputs.rope is not None
        self._ops.rotate(heads, inputs.rope, pairs_of(self._spec.rope), inputs.batch)
