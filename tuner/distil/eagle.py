"""EAGLE and EAGLE-3 heads, for training."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tune.engine.models.families import llama
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import ModelSpec
from tune.tuner.distil.layer_config import layer_config
from tune.tuner.distil.student import DraftPrediction, Student
from tune.tuner.distil.teacher import Teacher, TrainingBatch, root_mean_square

_TRAINED_DRAFTS = 2  # the second reads the head's own state, as all later ones do in inference
_STATE_LOSS_WEIGHT = 10

KeysAndValues = tuple[Tensor, Tensor]  # each [example, KV head, position, head size]


class _DecoderLayer(nn.Module):
    """A Llama layer without its input norm. Its parameters have the names that a checkpoint uses."""

    def __init__(self, spec: ModelSpec, input_size: int) -> None:
        super().__init__()
        (layer,) = spec.layers
        assert layer.attention and isinstance(layer.feed_forward, MlpSpec)
        self._attention = layer.attention
        hidden_size = spec.hidden_size
        intermediate_size = layer.feed_forward.intermediate_size
        query_size = self._attention.heads * self._attention.head_size
        kv_size = self._attention.kv_heads * self._attention.head_size
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(input_size, query_size, bias=False),
                "o_proj": nn.Linear(query_size, hidden_size, bias=False),
                "k_proj": nn.Linear(input_size, kv_size, bias=False),
                "v_proj": nn.Linear(input_size, kv_size, bias=False),
            }
        )
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": nn.Linear(hidden_size, intermediate_size, bias=False),
                "up_proj": nn.Linear(hidden_size, intermediate_size, bias=False),
                "down_proj": nn.Linear(intermediate_size, hidden_size, bias=False),
            }
        )
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, layer.norm.eps)

    def forward(self, x: Tensor, residual: Tensor, cache: KeysAndValues | None) -> tuple[Tensor, KeysAndValues]:
        """Returns the output, and the first draft's keys and values, which the second draft passes as `cache`."""
        q, k, v = self._queries_keys_values(x)
        length = x.shape[1]
        all_pairs = torch.ones(length, length, dtype=torch.bool, device=x.device)
        if cache is None:
            cache = (k, v)
            mask = all_pairs.tril()
        else:
            # As in inference, a second draft sees the first draft's keys at earlier positions, and its own key.
            k = torch.cat([cache[0], k], 2)
            v = torch.cat([cache[1], v], 2)
            mask = torch.cat([all_pairs.tril(-1), torch.eye(length, dtype=torch.bool, device=x.device)], 1)
        attended = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        residual = residual + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))

        x = self.post_attention_layernorm(residual)
        x = self.mlp["down_proj"](functional.silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x))
        return x + residual, cache

    def _queries_keys_values(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each as [example, head, position, head size], with RoPE applied."""
        assert self._attention.rope
        cos, sin = self._attention.rope.table(x.shape[1]).to(x.device).chunk(2, 1)

        def projected(name: str) -> Tensor:
            flat: Tensor = self.self_attn[name](x)
            return flat.reshape(*x.shape[:2], -1, self._attention.head_size).transpose(1, 2)

        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, 3)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], 3)

        return rotated(projected("q_proj")), rotated(projected("k_proj")), projected("v_proj")


class _EagleStudentBase(Student):
    """What both versions share: a projection `fc`, and a decoder layer that reads a state and the token after it."""

    learning_rate = 1.5e-3

    def __init__(self, teacher: Teacher, attention_input_size: int, fc_input_rms: Tensor) -> None:
        super().__init__()
        self._teacher = teacher
        self._config = layer_config(teacher.config, teacher.spec)
        self.layer = _DecoderLayer(llama.read(HfConfig(self._config)), attention_input_size)
        # The inputs of `fc` differ much in size. They are divided by their RMS in training, and the checkpoint has
        # that folded into the weight.
        self.fc = nn.Linear(len(fc_input_rms), teacher.spec.hidden_size, bias=False)
        self._fc_input_rms = fc_input_rms

    def predict(self, batch: TrainingBatch) -> Iterator[DraftPrediction]:
        embeddings = self._teacher.embedding[batch.next_token_ids].float()
        states = self._states_from_target(batch)
        cache = None
        for draft in range(_TRAINED_DRAFTS):
            x, residual = self._layer_inputs(embeddings, states)
            output, cache = self.layer(x, residual, cache)
            rows, starts = batch.positions_with_a_target(draft + 1)
            # The output at a position stands for the model's state at the next one.
            predicted_states = output[rows, starts + draft]
            positions = starts + draft + 1
            yield DraftPrediction(
                rows=rows,
                positions=positions,
                auxiliary_loss=self._state_loss(predicted_states, batch.final_states[rows, positions]),
                logprobs=self._logits(predicted_states).log_softmax(1),
            )
            states = torch.cat([states[:, :1], output[:, :-1]], 1)

    def _shared_checkpoint(self, layer_name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {f"{layer_name}.{name}": tensor for name, tensor in self.layer.state_dict().items()}
        tensors["fc.weight"] = self.fc.weight / self._fc_input_rms
        return self._config, tensors

    def _state_loss(self, predicted: Tensor, target: Tensor) -> Tensor | float:
        return 0.0

    @abstractmethod
    def _states_from_target(self, batch: TrainingBatch) -> Tensor:
        """Returns the states that the first draft reads."""

    @abstractmethod
    def _layer_inputs(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the attention's input and the residual."""

    @abstractmethod
    def _logits(self, states: Tensor) -> Tensor:
        """Returns logits over the draft vocabulary."""


class EagleStudent(_EagleStudentBase):
    """An EAGLE head, which reads the model's final state and shares its LM head.

    It also learns to predict the model's next state, which keeps the logits of rarer tokens right.
    """

    def __init__(self, teacher: Teacher) -> None:
        embedding_rms = root_mean_square(teacher.embedding[teacher.draft_token_ids])
        super().__init__(teacher, teacher.spec.hidden_size, torch.cat([embedding_rms, teacher.final_rms]))

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self._shared_checkpoint("layers.0")

    def _states_from_target(self, batch: TrainingBatch) -> Tensor:
        return batch.final_states

    def _layer_inputs(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self.fc(torch.cat([embeddings, states], 2) / self._fc_input_rms)
        return x, x

    def _logits(self, states: Tensor) -> Tensor:
        return states @ self._teacher.draft_head.T

    def _state_loss(self, predicted: Tensor, target: Tensor) -> Tensor:
        rms = self._teacher.final_rms
        return _STATE_LOSS_WEIGHT * functional.smooth_l1_loss(predicted / rms, target / rms)


class Eagle3Student(_EagleStudentBase):
    """An EAGLE-3 head, which reads the states of three tapped layers and has its own LM head."""

    def __init__(self, teacher: Teacher) -> None:
        hidden_size = teacher.spec.hidden_size
        eps = teacher.spec.final_norm.eps
        super().__init__(teacher, 2 * hidden_size, teacher.tapped_rms)
        self.embedding_norm = nn.RMSNorm(hidden_size, eps)
        self.state_norm = nn.RMSNorm(hidden_size, eps)
        self.final_norm = nn.RMSNorm(hidden_size, eps)
        self.lm_head = nn.Parameter(teacher.draft_head * teacher.final_rms / 2)

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config, tensors = self._shared_checkpoint("midlayer")
        token_ids = self._teacher.draft_token_ids
        all_token_ids = torch.arange(self._teacher.spec.vocab_size, device=token_ids.device)
        tensors |= {
            "midlayer.input_layernorm.weight": self.embedding_norm.weight,
            "midlayer.hidden_norm.weight": self.state_norm.weight,
            "norm.weight": self.final_norm.weight,
            "lm_head.weight": self.lm_head,
            "d2t": token_ids - all_token_ids[: len(token_ids)],  # what to add to a draft's id to get the target's
            "t2d": torch.isin(all_token_ids, token_ids),  # whether the draft has a token of the target
        }
        return config | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(token_ids)}, tensors

    def _states_from_target(self, batch: TrainingBatch) -> Tensor:
        states: Tensor = self.fc(batch.tapped_states / self._fc_input_rms)
        return states

    def _layer_inputs(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([self.embedding_norm(embeddings), self.state_norm(states)], 2), states

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.final_norm(states) @ self.lm_head.T
        return logits
