"""The layer spec: a description of one layer, with no tensors.

A layer has a mixer, which moves information between tokens, a feed-forward, which works on each token alone, and
norms around the two. Each part answers for its own parameters, arithmetic, sharding and cache. Planning and prediction
read only these answers, and `models/layers` builds the real layer from the same record.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from tune.engine.kv_cache.spec import CacheKind, CacheSpec, FullAttention, NoCache, SlidingWindow
from tune.engine.models.spec.rope import Rope
from tune.engine.models.spec.shard import Shard

Activation = Literal["silu", "gelu", "gelu_tanh"]


class MatrixShape(NamedTuple):
    """The size of one projection."""

    outputs: int
    inputs: int


class Matrices(NamedTuple):
    """Matrices of one shape and format: a projection, or the same projection of all experts."""

    name: str  # of the first one's module
    shape: MatrixShape
    copies: int = 1
    is_precise: bool = False  # whether they always have the model's dtype


def _one_of_each(projections: dict[str, MatrixShape]) -> list[Matrices]:
    return [Matrices(name, shape) for name, shape in projections.items()]


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """An RMSNorm, or a LayerNorm with a bias."""

    eps: float
    kind: Literal["rms", "layer"] = "rms"
    gain_offset: float = 0.0  # is added to the stored gains
    replaces_residual: bool = False  # whether its result also becomes the residual, as in a post-norm model


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """A mixer: self-attention, in which groups of query heads share a KV head."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None = None
    alibi: bool = False
    window: int = 0  # if not 0, a token sees only so many positions, its own among them
    is_causal: bool = True
    scale: float | None = None  # of the scores; by default, 1 over the root of the head size
    score_cap: float = 0.0  # if not 0, scores are soft-capped at this
    qk_norm: NormSpec | None = None  # of each query and key head, before the rope
    qkv_bias: bool = False
    output_bias: bool = False

    @property
    def max_ranks(self) -> int:
        """The most tensor-parallel ranks that can share it."""
        return self.heads

    def sharded(self, shard: Shard) -> Self:
        """Returns it with one worker's sizes."""
        heads, kv_heads = shard.heads(self.heads, self.kv_heads)
        return replace(self, heads=len(heads), kv_heads=len(kv_heads))

    def projections(self, hidden_size: int) -> dict[str, MatrixShape]:
        """Returns the matrices that a LoRA adapter can change, by their names within a layer."""
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": MatrixShape(queries, hidden_size),
            "self_attn.k_proj": MatrixShape(keys, hidden_size),
            "self_attn.v_proj": MatrixShape(keys, hidden_size),
            "self_attn.o_proj": MatrixShape(hidden_size, queries),
        }

    def matrices(self, hidden_size: int) -> list[Matrices]:
        """Returns all its matrices, by their names within a layer."""
        return _one_of_each(self.projections(hidden_size))

    def parameters(self, hidden_size: int, tokens: int | None = None) -> int:
        """Returns how many weights it has; or, given a step's `tokens`, how many that step reads."""
        return sum(outputs * inputs for outputs, inputs in self.projections(hidden_size).values())

    def cache_spec(self, dtype: str) -> CacheSpec:
        kind: CacheKind = FullAttention()
        if not self.is_causal:
            kind = NoCache()
        elif self.window:
            kind = SlidingWindow(self.window)
        return CacheSpec(kind=kind, kv_heads=self.kv_heads, head_size=self.head_size, dtype=dtype)


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A feed-forward sublayer: a dense MLP."""

    intermediate_size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False

    @property
    def max_ranks(self) -> int:
        return self.intermediate_size

    @property
    def up_names(self) -> tuple[str, ...]:
        """The projections that read its input."""
        return ("gate_proj", "up_proj") if self.gated else ("up_proj",)

    def sharded(self, shard: Shard) -> Self:
        return replace(self, intermediate_size=len(shard.columns(self.intermediate_size)))

    def projections(self, hidden_size: int) -> dict[str, MatrixShape]:
        found = {f"mlp.{name}": MatrixShape(self.intermediate_size, hidden_size) for name in self.up_names}
        return found | {"mlp.down_proj": MatrixShape(hidden_size, self.intermediate_size)}

    def matrices(self, hidden_size: int) -> list[Matrices]:
        return _one_of_each(self.projections(hidden_size))

    def parameters(self, hidden_size: int, tokens: int | None = None) -> int:
        return (len(self.up_names) + 1) * self.intermediate_size * hidden_size

    def scratch_size(self, hidden_size: int, shard: Shard) -> int:
        """Returns roughly how many values a worker holds for each token while it runs this sublayer."""
        return self.intermediate_size // shard.ranks


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """A feed-forward sublayer: a mixture of experts, each a gated SiLU MLP, behind a softmax router."""

    experts: int
    experts_per_token: int
    intermediate_size: int  # of one expert
    normalises: bool  # whether the chosen experts' weights are scaled to add up to 1

    @property
    def max_ranks(self) -> int:
        return self.intermediate_size

    def sharded(self, shard: Shard) -> Self:
        experts = shard.experts(self.experts)
        return replace(self, experts=len(experts), intermediate_size=len(shard.columns(self.intermediate_size)))

    def projections(self, hidden_size: int) -> dict[str, MatrixShape]:
        return {}  # adapters cannot change experts

    def matrices(self, hidden_size: int) -> list[Matrices]:
        up = MatrixShape(self.intermediate_size, hidden_size)
        return [
            Matrices("mlp.gate", MatrixShape(self.experts, hidden_size), is_precise=True),
            Matrices("mlp.experts.0.gate_proj", up, self.experts),
            Matrices("mlp.experts.0.up_proj", up, self.experts),
            Matrices("mlp.experts.0.down_proj", MatrixShape(hidden_size, self.intermediate_size), self.experts),
        ]

    def parameters(self, hidden_size: int, tokens: int | None = None) -> int:
        """A step reads the router, and the experts that its tokens can be expected to choose."""
        share_read = 1 if tokens is None else 1 - (1 - self.experts_per_token / self.experts) ** tokens
        return round(hidden_size * self.experts * (1 + 3 * self.intermediate_size * share_read))

    def scratch_size(self, hidden_size: int, shard: Shard) -> int:
        """Each chosen expert has an output, and with expert parallelism a worker sees all replicas' tokens."""
        outputs = 2 * hidden_size * (self.experts_per_token + 2) * shard.replicas
        return outputs + self.experts_per_token * self.intermediate_size // shard.ranks


MixerSpec = AttentionSpec
FeedForwardSpec = MlpSpec | MoeSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer: norm, mixer, norm, feed-forward. The mixer and the feed-forward each add to the residual."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norm: NormSpec
    has_output_norms: bool = False  # whether each of the two also ends in a norm

    @property
    def max_ranks(self) -> int:
        return min(self.mixer.max_ranks, self.feed_forward.max_ranks)

    def sharded(self, shard: Shard) -> Self:
        return replace(self, mixer=self.mixer.sharded(shard), feed_forward=self.feed_forward.sharded(shard))

    def projections(self, hidden_size: int) -> dict[str, MatrixShape]:
        return self.mixer.projections(hidden_size) | self.feed_forward.projections(hidden_size)

    def matrices(self, hidden_size: int) -> list[Matrices]:
        return self.mixer.matrices(hidden_size) + self.feed_forward.matrices(hidden_size)

    def parameters(self, hidden_size: int, tokens: int | None = None) -> int:
        """Leaves out norms and biases. A token costs two operations for each weight that a step of one token reads."""
        return self.mixer.parameters(hidden_size, tokens) + self.feed_forward.parameters(hidden_size, tokens)
