"""What lies between the tokens' embeddings and the first layer."""

from dataclasses import replace

import torch
from torch import Tensor

from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.norm import Norm
from tune.engine.models.spec.model import EmbeddingSpec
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


def _position_table(build: BuildContext, spec: EmbeddingSpec, types: Tensor | None) -> Tensor:
    """Most tokens have the first type, so that is added here once. The rows at the end are for a step's padding."""
    table = build.weights.take("model.embed_positions.weight", spec.learned_positions, build.hidden_size).float()
    table = table[spec.first_position :]
    if types is not None:
        table = table + types[0]
    return build.ops.vector(torch.cat([table, table.new_zeros(MAX_PADDING, build.hidden_size)]))
