"""Multi-token prediction: draft heads that were trained with the model, and come in its checkpoint."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tune.engine.kv_cache.spec import LayerCache
from tune.engine.models.drafts.mtp_spec import FINAL_NORM, PROJECTION, STATE_NORM, TOKEN_NORM, MtpSpec
from tune.engine.models.layers.attention import SelfAttention
from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.latent_attention import LatentAttention
from tune.engine.models.layers.layer import Layer
from tune.engine.models.layers.linear import Linear
from tune.engine.models.layers.norm import Norm
from tune.engine.models.layers.transformer import Transformer
from tune.engine.models.spec.rope import Rope


class Mtp:
    """The module that an MtpSpec describes, which implements `Heads`.

    The first draft reads the target's state after its final norm, and each later one the module's own, after its norm.
    """

    depth = 1 << 30  # each draft continues from the one before, so there is no limit

    def __init__(self, build: BuildContext, spec: MtpSpec, target: Transformer) -> None:
        self.layer_range = range(spec.num_layers)
        self._ops = build.ops
        self._target = target
        self._ropes = spec.ropes
        self._cache_specs = spec.cache_specs(build.cache_dtype, build.shard)
        self._token_norm = Norm(build, spec.final_norm, TOKEN_NORM)
        self._state_norm = Norm(build, spec.final_norm, STATE_NORM)
        self._projection = Linear(build, 2 * spec.hidden_size, {PROJECTION: spec.hidden_size})
        self._layers = [Layer(build, layer, name) for layer, name in zip(spec.layers, spec.layer_names, strict=True)]
        self._final_norm = Norm(build, spec.final_norm, FINAL_NORM)
        build.weights.finish(("rotary_emb.inv_freq",))

    def cache_specs(self) -> list[LayerCache]:
        return self._cache_specs

    def ropes(self) -> list[Rope | None]:
        return self._ropes

    def from_target(self, target_states: Tensor) -> Tensor:
        return target_states.float()

    def write_cache(self, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]) -> None:
        """The first layer's keys and values are all that later positions see."""
        first = self._layers[0]
        assert isinstance(first.mixer, SelfAttention | LatentAttention)
        first.mixer.write_cache(first.input_norm(self._residual(token_ids, states)), inputs[0])

    def guess(
        self, draft_index: int, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]
    ) -> tuple[Tensor, Tensor]:
        residual = self._residual(token_ids, states)
        first, *later = self._layers
        x = first(first.input_norm(residual), residual, inputs[0])
        for layer, layer_inputs in zip(later, inputs[1:], strict=True):
            x = layer(layer.input_norm(x, residual), residual, layer_inputs)
        x = self._final_norm(x, residual)
        return x.float(), self._target.logits(x)

    def _residual(self, token_ids: Tensor, states: Tensor) -> Tensor:
        """Returns what enters the first layer."""
        embedded = self._token_norm(self._target.embedding.lookup(token_ids))
        return self._projection(torch.cat([embedded, self._state_norm(states)], 1)).float()
