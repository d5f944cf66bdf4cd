"""What lies between the tokens' embeddings and the first layer."""

from dataclasses import replace

import torch
from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.linear import Linear, VocabParallelMatrix
from tune.engine.models.layers.norm import HeadsNorm, Norm, load_gains
from tune.engine.models.spec.model import EmbeddingSpec, ModelSpec
from tune.kernels.interface import MAX_PADDING, TokenBatch


class InputEmbedding:
    """Scales the tokens' embeddings, adds positions and types, and applies a norm: in place, as far as a model does."""

    def __init__(self, build: BuildContext, spec: EmbeddingSpec) -> None:
        self._ops = build.ops
        self._scale = spec.scale
        types = None
        self._type_changes = None  # by type, what a token gains over one of the first type
        if spec.token_types:
            types = build.weights.take("model.embed_types.weight", spec.token_types, build.hidden_size).float()
            self._type_changes = build.ops.vector(types - types[0])
        self._positions = _position_table(build, spec, types) if spec.learned_positions else None
        self._norm = None
        if spec.norm:
            self._norm = Norm(build, replace(spec.norm, replaces_residual=True), "model.embed_norm")

    def __call__(self, x: Tensor, batch: TokenBatch, token_types: Tensor | None) -> Tensor:
        positions = None if self._positions is None else self._ops.take_rows(self._positions, batch.positions)
        if positions is not None or self._scale != 1:
            self._ops.scale_and_add(x, self._scale, positions)
        if token_types is not None and self._type_changes is not None:
            self._ops.scale_and_add(x, 1.0, self._ops.take_rows(self._type_changes, token_types))
        if self._norm:
            self._norm(x)
        return x


class PerLayerEmbeddings:
    """Gives each layer a small embedding of its own: a row of a second table, plus a projection of the first's.

    The row is scaled by the root of its size, the projection is normalised, and their sum is divided by the root of 2.
    """

    def __init__(self, build: BuildContext, spec: ModelSpec) -> None:
        self._ops = build.ops
        width = spec.per_layer_input_width
        self._size = width // spec.num_layers
        self._table = VocabParallelMatrix(build, "model.embed_tokens_per_layer", spec.vocab_size, width=width)
        self._projection = Linear(build, spec.hidden_size, {"model.per_layer_model_proj": width})
        gains = load_gains(build, spec.final_norm, "model.per_layer_projection_norm", self._size) / 2**0.5
        # The projection is to be divided by the root of the hidden size first. The norm undoes all of that but its eps.
        self._norm = HeadsNorm(build, gains.expand(spec.num_layers, -1), spec.final_norm.eps * spec.hidden_size)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        """Returns a view for each layer."""
        projected = self._projection(self._ops.join([embedded]))
        self._norm(projected)
        rows = self._ops.scale_and_add(self._table.lookup(token_ids), (self._size / 2) ** 0.5, projected)
        return torch.split(rows, self._size, 1)


def _position_table(build: BuildContext, spec: EmbeddingSpec, types: Tensor | None) -> Tensor:
    """Most tokens have the first type, so that is added here once. The rows at the end are for a step's padding."""
    table = build.weights.take("model.embed_positions.weight", spec.learned_positions, build.hidden_size).float()
    table = table[spec.first_position :]
    if types is not None:
        table = table + types[0]
    return build.ops.vector(torch.cat([table, table.new_zeros(MAX_PADDING, build.hidden_size)]))
