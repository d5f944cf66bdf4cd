"""EAGLE and EAGLE-3: a layer that predicts the target's next state from its current one and the next token."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tune.engine.errors import ConfigError
from tune.engine.kv_cache.spec import LayerCache
from tune.engine.models.layers.attention import SelfAttention
from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.layer import Layer, build_sublayer
from tune.engine.models.layers.linear import Linear, VocabParallelMatrix
from tune.engine.models.layers.norm import Norm
from tune.engine.models.layers.transformer import Transformer
from tune.engine.models.loading.weights import StoredWeights
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.rope import Rope

_UNUSED_TENSORS = ("rotary_emb.inv_freq", "d2t", "t2d")
_NUM_TAPS = 3


def rename(name: str) -> str:
    """Turns a tensor's name in any published layout into the one that is loaded here."""
    return re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))


def taps_of(num_layers: int) -> tuple[int, int, int]:
    """Returns the target's layers whose input EAGLE-3 reads by default: an early, a middle and a late one."""
    if num_layers < 3:
        raise ConfigError(f"EAGLE-3 needs a model of at least 3 layers, and this one has {num_layers}")
    return 2, num_layers // 2, num_layers - 3


def taps_for(config: Mapping[str, Any], checkpoint: StoredWeights, target: ModelSpec) -> Sequence[int]:
    """Returns the layers that these heads read. The shape of `fc` tells EAGLE-3 from EAGLE, which reads none."""
    if checkpoint.peek("fc.weight").shape[-1] != _NUM_TAPS * target.hidden_size:
        return ()
    named = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    taps: Sequence[int] = named or config.get("eagle_aux_hidden_state_layer_ids") or taps_of(target.num_layers)
    if len(taps) != _NUM_TAPS or not all(tap in range(target.num_layers) for tap in taps):
        raise ConfigError(f"the heads read the layers {taps}, and the model has {target.num_layers}")
    return taps


class _EagleLayers(ABC):
    """What EAGLE and EAGLE-3 share: Llama layers, of which the first has no input norm of the usual kind."""

    depth = 1 << 30  # each draft continues from the one before, so there is no limit

    def __init__(
        self,
        build: BuildContext,
        spec: ModelSpec,
        checkpoint: StoredWeights,
        target: Transformer,
        attention_inputs: int,
    ) -> None:
        self.layer_range = range(spec.num_layers)
        self._spec = spec
        self._cache_dtype = build.cache_dtype
        self._ops = build.ops
        self._shard = build.shard
        self._target = target
        if "embed_tokens.weight" in checkpoint.names:
            self._embedding = VocabParallelMatrix(build, "embed_tokens", spec.vocab_size)
        else:
            self._embedding = target.embedding
        first = spec.layers[0]
        assert first.attention and first.feed_forward
        self._attention = SelfAttention(build, first.attention, "layers.0.self_attn", attention_inputs)
        self._mlp_norm = Norm(build, first.norm, "layers.0.post_attention_layernorm")
        self._mlp = build_sublayer(build, first.feed_forward, "layers.0")
        self._later = [Layer(build, spec.layers[index], f"layers.{index}") for index in self.layer_range[1:]]

    def cache_specs(self) -> list[LayerCache]:
        return self._spec.cache_specs(self._cache_dtype, self._shard)

    def ropes(self) -> list[Rope | None]:
        return self._spec.ropes

    def write_cache(self, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]) -> None:
        if self._later:
            self._forward(token_ids, states, inputs)
        else:  # keys and values are all that later positions see
            x, _ = self._first_input(token_ids, states)
            self._attention.write_cache(x, inputs[0])

    def guess(
        self, draft_index: int, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]
    ) -> tuple[Tensor, Tensor]:
        states = self._forward(token_ids, states, inputs)
        return states, self._logits(states)

    def _forward(self, token_ids: Tensor, states: Tensor, inputs: Sequence[LayerInputs]) -> Tensor:
        x, residual = self._first_input(token_ids, states)
        x = self._attention(x, inputs[0])
        x = self._mlp(self._mlp_norm(x, residual), inputs[0])
        for layer, layer_inputs in zip(self._later, inputs[1:], strict=True):
            x = layer(layer.input_norm(x, residual), residual, layer_inputs)
        return residual + x

    def _side_by_side(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1).to(self._ops.activation_dtype)

    @abstractmethod
    def _first_input(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first attention's input, and a residual that may be overwritten."""

    @abstractmethod
    def _logits(self, states: Tensor) -> Tensor: ...


class Eagle(_EagleLayers):
    """EAGLE heads, which read the target's final hidden states and use the target's head."""

    def __init__(self, build: BuildContext, spec: ModelSpec, checkpoint: StoredWeights, target: Transformer) -> None:
        size = spec.hidden_size
        self._fc = Linear(build, 2 * size, {"fc": size}, bias="fc.bias" in checkpoint.names)
        super().__init__(build, spec, checkpoint, target, attention_inputs=size)
        checkpoint.finish(_UNUSED_TENSORS)

    def from_target(self, target_states: Tensor) -> Tensor:
        return target_states.float()

    def _first_input(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(self._side_by_side([self._embedding.lookup(token_ids), states]))
        return x, x.to(torch.float32, copy=True)

    def _logits(self, states: Tensor) -> Tensor:
        return self._target.logits(states.to(self._ops.activation_dtype))


class Eagle3(_EagleLayers):
    """EAGLE-3 heads, which read three of the target's layers and have a head over a part of the vocabulary."""

    def __init__(
        self, build: BuildContext, spec: ModelSpec, checkpoint: StoredWeights, target: Transformer, norms_residual: bool
    ) -> None:
        size = spec.hidden_size
        self._norms_residual = norms_residual
        self._fc = Linear(build, _NUM_TAPS * size, {"fc": size}, bias="fc.bias" in checkpoint.names)
        self._token_norm = Norm(build, spec.layers[0].norm, "layers.0.input_layernorm")
        self._state_norm = Norm(build, spec.layers[0].norm, "layers.0.hidden_norm")
        self._final_norm = Norm(build, spec.final_norm, "norm")
        self._token_ids = _target_token_ids(checkpoint, spec.vocab_size).to(build.ops.device.place)
        self._head = VocabParallelMatrix(build, "lm_head", len(self._token_ids))
        super().__init__(build, spec, checkpoint, target, attention_inputs=2 * size)
        checkpoint.finish(_UNUSED_TENSORS)

    def from_target(self, target_states: Tensor) -> Tensor:
        return self._fc(target_states).float()

    def _first_input(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        x = self._side_by_side([self._token_norm(self._embedding.lookup(token_ids)), normed])
        residual = normed if self._norms_residual else states
        return x, residual.to(torch.float32, copy=True)

    def _logits(self, states: Tensor) -> Tensor:
        """Spreads its logits over the whole vocabulary, so that each token meets the target's sampling noise."""
        logits = states.new_full((len(states), self._spec.vocab_size), -math.inf)
        return logits.index_copy_(1, self._token_ids, self._head.logits(self._final_norm(states)))


def load(
    build: BuildContext, spec: ModelSpec, config: Mapping[str, Any], checkpoint: StoredWeights, target: Transformer
) -> Eagle | Eagle3:
    """Loads whichever of the two the checkpoint holds."""
    if taps_for(config, checkpoint, target.spec):
        return Eagle3(build, spec, checkpoint, target, norms_residual=bool(config.get("norm_before_residual")))
    return Eagle(build, spec, checkpoint, target)


def _target_token_ids(checkpoint: StoredWeights, vocab_size: int) -> Tensor:
    """Returns the target's token for each row of EAGLE-3's head. `d2t` holds each one's distance from its row."""
    num_rows = len(checkpoint.peek("lm_head.weight"))
    offsets = checkpoint.peek("d2t").long() if "d2t" in checkpoint.names else torch.zeros(vocab_size, dtype=torch.long)
    token_ids = torch.arange(len(offsets)) + offsets.flatten()
    if offsets.shape != (num_rows,) or token_ids.min() < 0 or token_ids.max() >= vocab_size:
        raise ConfigError(f"d2t does not map the heads' {num_rows} tokens into the model's vocabulary of {vocab_size}")
    return token_ids
