"""EAGLE and EAGLE-3: a layer that predicts the target's next state from its current one and the next token."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tune.engine.errors import ConfigError
from tune.engine.models.layers.basic import Linear, Norm, Vocabulary
from tune.engine.models.layers.blocks import Context, Mlp, SelfAttention
from tune.engine.models.layers.transformer import Layer, Transformer
from tune.engine.models.loading.weights import Checkpoint
from tune.engine.models.spec.architecture import Architecture
from tune.kernels.interface import Ops

_SPARE = ("rotary_emb.inv_freq", "d2t", "t2d")


def rename(name: str) -> str:
    return re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))


def taps_of(layers: int) -> tuple[int, int, int]:
    """The target's layers whose input EAGLE-3 reads."""
    if layers < 3:
        raise ConfigError(f"EAGLE-3 needs a model of at least 3 layers, and this one has {layers}")
    return 2, layers // 2, layers - 3


def taps_for(config: Mapping[str, Any], weights: Checkpoint, target: Architecture) -> Sequence[int]:
    """The layers that these heads read. The shape of `fc` tells EAGLE-3 from EAGLE, which reads none."""
    if weights.peek("fc.weight").shape[-1] != 3 * target.width:
        return ()
    named = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    taps: Sequence[int] = named or config.get("eagle_aux_hidden_state_layer_ids") or taps_of(target.layers)
    if len(taps) != 3 or not all(tap in range(target.layers) for tap in taps):
        raise ConfigError(f"the heads read the layers {taps}, and the model has {target.layers}")
    return taps


class _Eagle:
    """States are float32 between calls. The first layer has no norm of the usual kind: `_enter` makes its input."""

    depth = 1 << 30

    def __init__(
        self, s: Architecture, ops: Ops, weights: Checkpoint, target: Transformer, attention_inputs: int
    ) -> None:
        self.shape, self._ops, self._target = s, ops, target
        has_own = "embed_tokens.weight" in weights.names
        self._embedding = (
            Vocabulary(ops, weights, "embed_tokens", s.vocab_size, s.width) if has_own else target.embedding
        )
        self._attention = SelfAttention(s, ops, weights, "layers.0.self_attn", inputs=attention_inputs)
        self._mlp_norm = Norm(s, ops, weights, "layers.0.post_attention_layernorm")
        self._mlp = Mlp(s, ops, weights, "layers.0.mlp")
        self._later = [Layer(s, ops, weights, f"layers.{i}", i) for i in range(1, s.layers)]

    def remember(self, token_ids: Tensor, states: Tensor, contexts: Sequence[Context]) -> None:
        if self._later:
            self._forward(token_ids, states, contexts)
        else:  # keys and values are all that later positions see
            self._attention.store(self._enter(token_ids, states)[0], contexts[0])

    def guess(self, _: int, token_ids: Tensor, states: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Tensor]:
        states = self._forward(token_ids, states, contexts)
        return states, self._logits(states)

    def _forward(self, token_ids: Tensor, states: Tensor, contexts: Sequence[Context]) -> Tensor:
        x, residual = self._enter(token_ids, states)
        x = self._mlp(self._mlp_norm(self._attention(x, contexts[0]), residual), contexts[0])
        for layer, context in zip(self._later, contexts[1:], strict=True):
            x = layer.attention(layer.attention_norm(x, residual), context)
            x = layer.mlp(layer.mlp_norm(x, residual), context)
        return residual + x

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1).to(self._ops.activation_dtype)

    def _enter(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first attention's input, and a residual that may be overwritten."""
        raise NotImplementedError

    def _logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError


class Eagle(_Eagle):
    """It reads the target's final hidden states, and writes to the target's head."""

    def __init__(self, s: Architecture, ops: Ops, weights: Checkpoint, target: Transformer) -> None:
        self._fc = Linear(ops, weights, 2 * s.width, {"fc": s.width}, bias="fc.bias" in weights.names)
        super().__init__(s, ops, weights, target, s.width)
        weights.finish(_SPARE)

    def read(self, target_states: Sequence[Tensor]) -> Tensor:
        return target_states[0].float()

    def _enter(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(self._joined([self._embedding.lookup(token_ids), states]))
        return x, x.to(torch.float32, copy=True)

    def _logits(self, states: Tensor) -> Tensor:
        return self._target.logits(states.to(self._ops.activation_dtype))


class Eagle3(_Eagle):
    """It reads three of the target's layers, and has a head of its own over a part of the vocabulary."""

    def __init__(
        self, s: Architecture, ops: Ops, weights: Checkpoint, target: Transformer, config: Mapping[str, Any]
    ) -> None:
        self._norms_residual = bool(config.get("norm_before_residual"))
        self._fc = Linear(ops, weights, 3 * s.width, {"fc": s.width}, bias="fc.bias" in weights.names)
        self._token_norm, self._state_norm, self._norm = (
            Norm(s, ops, weights, name) for name in ("layers.0.input_layernorm", "layers.0.hidden_norm", "norm")
        )
        size = len(weights.peek("lm_head.weight"))
        offsets = weights.peek("d2t").long() if "d2t" in weights.names else torch.zeros(s.vocab_size, dtype=torch.long)
        token_ids = torch.arange(len(offsets)) + offsets.flatten()
        if offsets.shape != (size,) or token_ids.min() < 0 or token_ids.max() >= s.vocab_size:
            raise ConfigError(
                f"d2t does not map the heads' {size} tokens into the model's vocabulary of {s.vocab_size}"
            )
        self._token_ids = token_ids.to(ops.device.place)
        self._head = Vocabulary(ops, weights, "lm_head", size, s.width)
        super().__init__(s, ops, weights, target, 2 * s.width)
        weights.finish(_SPARE)

    def read(self, target_states: Sequence[Tensor]) -> Tensor:
        return self._fc(self._joined(target_states[1:])).float()

    def _enter(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        x = self._joined([self._token_norm(self._embedding.lookup(token_ids)), normed])
        return x, (normed if self._norms_residual else states).to(torch.float32, copy=True)

    def _logits(self, states: Tensor) -> Tensor:
        """They go to their places in the whole vocabulary, where they meet the target's noise."""
        logits = states.new_full((len(states), self.shape.vocab_size), -math.inf)
        return logits.index_copy_(1, self._token_ids, self._head.logits(self._norm(states)))


def load(
    config: Mapping[str, Any], shape: Architecture, ops: Ops, weights: Checkpoint, target: Transformer
) -> Eagle | Eagle3:
    if taps_for(config, weights, target.shape):
        return Eagle3(shape, ops, weights, target, config)
    return Eagle(shape, ops, weights, target)
