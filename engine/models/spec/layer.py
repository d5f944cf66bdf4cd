"""The layer spec: a description of one layer, with no tensors.

A layer has a mixer, which moves information between tokens, a feed-forward, which works on each token alone, and
norms around the two. Each part answers for its own parameters, arithmetic, sharding and cache. Planning and prediction
read only these answers, and `models/layers` builds the real layer from the same record.
"""

from dataclasses import dataclass, replace
from typing import Self

from tune.engine.kv_cache.spec import LayerCache
from tune.engine.models.spec.attention import AttentionSpec, LatentAttentionSpec
from tune.engine.models.spec.feed_forward import Activation, FeedForwardSpec, MoeSpec
from tune.engine.models.spec.rope import Rope
from tune.engine.models.spec.shard import Shard
from tune.engine.models.spec.sublayer import (
    JoinedTensor,
    Matrices,
    MatrixShape,
    MixerSpec,
    NormSpec,
    SublayerSpec,
    projection,
)

_PARALLEL_MOE_NORMS = 4  # after the MLP; and before the router, before the experts and after them


@dataclass(frozen=True, kw_only=True)
class PerLayerInputSpec:
    """A small embedding of the token that each layer has for itself, as in the small Gemma 4 models.

    After the feed-forward it is gated by the residual, projected to the hidden size, and added.
    """

    size: int
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer: norm, mixer, norm, feed-forward. Those two each add to the residual, and one of them may be absent."""

    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | None
    norm: NormSpec
    has_input_norms: bool = True  # whether each of the two begins with a norm
    has_output_norms: bool = False  # and whether each ends in one
    output_scale: float = 1.0  # of what each of the two adds
    parallel_moe: MoeSpec | None = None  # runs beside the feed-forward, with norms of its own
    per_layer_input: PerLayerInputSpec | None = None
    has_scalar: bool = False  # whether it ends by multiplying the residual by a stored number

    @property
    def sublayers(self) -> list[SublayerSpec]:
        return [each for each in (self.mixer, self.feed_forward, self.parallel_moe) if each]

    @property
    def attention(self) -> AttentionSpec | None:
        """Its mixer, if that is ordinary attention."""
        return self.mixer if isinstance(self.mixer, AttentionSpec) else None

    @property
    def moe(self) -> MoeSpec | None:
        return self.feed_forward if isinstance(self.feed_forward, MoeSpec) else self.parallel_moe

    @property
    def rope(self) -> Rope | None:
        return self.mixer.rope if isinstance(self.mixer, AttentionSpec | LatentAttentionSpec) else None

    @property
    def max_ranks(self) -> int:
        return min(each.max_ranks for each in self.sublayers)

    def sharded(self, shard: Shard) -> Self:
        return replace(
            self,
            mixer=self.mixer.sharded(shard) if self.mixer else None,
            feed_forward=self.feed_forward.sharded(shard) if self.feed_forward else None,
            parallel_moe=self.parallel_moe.sharded(shard) if self.parallel_moe else None,
        )

    def matrices(self, hidden_size: int) -> list[Matrices]:
        found = [matrices for each in self.sublayers for matrices in each.matrices(hidden_size)]
        return found + self._per_layer_matrices(hidden_size)

    def projections(self, hidden_size: int) -> dict[str, MatrixShape]:
        """Returns the matrices that a LoRA adapter can change, by their names within a layer."""
        return {each.name: each.shape for each in self.matrices(hidden_size) if each.is_adaptable}

    def joined_tensors(self) -> list[JoinedTensor]:
        return [joined for each in self.sublayers for joined in each.joined_tensors()]

    def parameters(self, hidden_size: int) -> int:
        """Counts all its parameters, with norms and biases."""
        in_sequence = len([each for each in (self.mixer, self.feed_forward) if each])
        norms = in_sequence * [self.has_input_norms, self.has_output_norms].count(True)
        norms += (_PARALLEL_MOE_NORMS if self.parallel_moe else 0) + (1 if self.per_layer_input else 0)
        return (
            sum(each.weights + each.biases for each in self.matrices(hidden_size))
            + sum(each.other_parameters(hidden_size) for each in self.sublayers)
            + norms * self.norm.parameters(hidden_size)
        )

    def weights_read(self, hidden_size: int, tokens: int | None = None) -> int:
        """Counts its matrices' weights: all, or those that a step of so many tokens reads.

        A token costs two operations for each weight that a step of one token reads.
        """
        of_sublayers = sum(each.weights_read(hidden_size, tokens) for each in self.sublayers)
        return of_sublayers + sum(each.weights for each in self._per_layer_matrices(hidden_size))

    def cache_spec(self, dtype: str) -> LayerCache:
        return self.mixer.cache_spec(dtype) if self.mixer else None

    def _per_layer_matrices(self, hidden_size: int) -> list[Matrices]:
        if not self.per_layer_input:
            return []
        size = self.per_layer_input.size
        return [
            projection("per_layer_input.gate_proj", size, hidden_size),
            projection("per_layer_input.down_proj", hidden_size, size),
        ]
