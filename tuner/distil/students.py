"""Heads as torch modules that can be trained, and how each is written in its published layout."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tune.tuner.distil.teacher import Batch, Teacher


class Guess(NamedTuple):
    """Of one draft after each of some positions."""

    rows: Tensor
    positions: Tensor  # of the model's state whose next token is guessed
    log_probabilities: Tensor  # over the teacher's tokens
    other_loss: Tensor | float = 0.0


class Student(nn.Module):
    learning_rate: float

    def guesses(self, batch: Batch) -> Iterator[Guess]:
        """Yields the first draft, the second, and so on."""
        raise NotImplementedError

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns config.json and the tensors."""
        raise NotImplementedError


class Medusa(Student):
    """Each head starts as the model's own. Tokens that the answers hardly use keep a logit of 0."""

    learning_rate = 2e-3

    def __init__(self, teacher: Teacher, heads: int) -> None:
        super().__init__()
        self.teacher, width = teacher, teacher.spec.hidden_size
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(heads))
        for parameter in self.blocks.parameters():
            nn.init.zeros_(parameter)
        self.heads = nn.ParameterList(teacher.head * teacher.scales[0] / 2 for _ in range(heads))
        self._log_unused = math.log(max(teacher.spec.vocab_size - len(teacher.head), 1e-30))

    def guesses(self, batch: Batch) -> Iterator[Guess]:
        for ahead, (block, head) in enumerate(zip(self.blocks, self.heads, strict=True), 1):
            rows, positions = batch.places(ahead)
            x, scale = batch.final[rows, positions], self.teacher.scales[0]
            logits = (x + functional.silu(block(x / scale))) / scale @ head.T
            with_unused = functional.pad(logits, (0, 1), value=self._log_unused)
            yield Guess(rows, positions + ahead, with_unused.log_softmax(1)[:, :-1])

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        s, scale, tensors = self.teacher.spec, self.teacher.scales[0], dict[str, Tensor]()
        for index, (block, head) in enumerate(zip(self.blocks, self.heads, strict=True)):
            tensors[f"blocks.{index}.layers.0.weight"] = block.get_parameter("weight") / scale
            tensors[f"blocks.{index}.layers.0.bias"] = block.get_parameter("bias")
            whole = head.new_zeros(s.vocab_size, s.hidden_size)
            tensors[f"lm_heads.{index}.weight"] = whole.index_copy_(0, self.teacher.token_ids, head / scale)
        config = {"model_type": "medusa", "architectures": ["MedusaModel"], "medusa_fc_bias": True}
        sizes = {
            "hidden_size": s.hidden_size,
            "vocab_size": s.vocab_size,
            "num_heads": len(self.heads),
            "num_hidden_layers": 1,
        }
        return config | sizes, tensors


class _Layer(nn.Module):
    """A Llama layer from the attention's input on, with the parameters' usual names."""

    def __init__(self, teacher: Teacher, inputs: int) -> None:
        super().__init__()
        layer = teacher.spec.layers[0]
        hidden_size = teacher.spec.hidden_size
        intermediate_size = layer.feed_forward.intermediate_size
        attention = self._attention = layer.mixer
        query_size = attention.heads * attention.head_size
        sizes = {"q": (inputs, query_size), "o": (query_size, hidden_size)}
        sizes |= dict.fromkeys("kv", (inputs, attention.kv_heads * attention.head_size))
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(*size, bias=False) for name, size in sizes.items()})
        sizes = {
            "gate": (hidden_size, intermediate_size),
            "up": (hidden_size, intermediate_size),
            "down": (intermediate_size, hidden_size),
        }
        self.mlp = nn.ModuleDict({f"{name}_proj": nn.Linear(*size, bias=False) for name, size in sizes.items()})
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, layer.norm.eps)

    def forward(self, x: Tensor, residual: Tensor, cache: list[Tensor]) -> Tensor:
        """The first pass fills `cache`. A later one sees that before its own position, as a second draft does."""
        length, size = x.shape[1], self._attention.head_size
        q, k, v = (self.self_attn[f"{name}_proj"](x).unflatten(2, (-1, size)).transpose(1, 2) for name in "qkv")
        assert self._attention.rope
        cos, sin = self._attention.rope.table(length).to(x.device).chunk(2, 1)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], 3) for a, b in (q.chunk(2, 3), k.chunk(2, 3)))
        everything = torch.ones(length, length, dtype=torch.bool, device=x.device)
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
            visible = torch.cat([everything.tril(-1), everything.tril().triu()], 1)
        else:
            cache[:], visible = [k, v], everything.tril()
        mixed = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        residual = residual + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        x = self.post_attention_layernorm(residual)
        out: Tensor = self.mlp["down_proj"](functional.silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x))
        return out.add(residual)


class _Eagle(Student):
    """It is trained for two drafts, the second from its own state."""

    learning_rate = 1.5e-3

    def __init__(self, teacher: Teacher, attention_inputs: int, input_scales: Tensor) -> None:
        super().__init__()
        self.teacher, self.layer = teacher, _Layer(teacher, attention_inputs)
        # Its inputs differ much in size. They are evened out here, and the checkpoint has that folded into the weight.
        self.fc, self._input_scales = nn.Linear(len(input_scales), teacher.spec.hidden_size, bias=False), input_scales

    def guesses(self, batch: Batch) -> Iterator[Guess]:
        tokens, states, cache = self.teacher.embedding[batch.next_ids].float(), self._read(batch), list[Tensor]()
        for draft in range(2):
            out = self.layer(*self._enter(tokens, states), cache)
            rows, positions = batch.places(1 + draft)
            own = out[rows, positions + draft]
            loss = self._state_loss(own, batch.final[rows, positions + draft + 1])
            yield Guess(rows, positions + draft + 1, self._logits(own).log_softmax(1), loss)
            states = torch.cat([states[:, :1], out[:, :-1]], 1)

    def _common(self, layer_name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {f"{layer_name}.{name}": tensor for name, tensor in self.layer.state_dict().items()}
        config = self.teacher.config | {"num_hidden_layers": 1, "tie_word_embeddings": False}
        config |= {"attention_bias": False, "mlp_bias": False}
        return config, tensors | {"fc.weight": self.fc.weight / self._input_scales}

    def _state_loss(self, own: Tensor, wanted: Tensor) -> Tensor | float:
        return 0.0

    def _read(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _enter(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError


class Eagle(_Eagle):
    """It also learns the model's next state itself, which keeps the rarer tokens' logits in their place."""

    def __init__(self, teacher: Teacher) -> None:
        token_scale = teacher.embedding[teacher.token_ids].float().square().mean(0).sqrt().clamp(min=1e-4)
        super().__init__(teacher, teacher.spec.hidden_size, torch.cat([token_scale, teacher.scales[0]]))

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self._common("layers.0")

    def _read(self, batch: Batch) -> Tensor:
        return batch.final

    def _enter(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self.fc(torch.cat([tokens, states], 2) / self._input_scales)
        return x, x

    def _logits(self, states: Tensor) -> Tensor:
        return states @ self.teacher.head.T

    def _state_loss(self, own: Tensor, wanted: Tensor) -> Tensor:
        return 10 * functional.smooth_l1_loss(own / self.teacher.scales[0], wanted / self.teacher.scales[0])


class Eagle3(_Eagle):
    def __init__(self, teacher: Teacher) -> None:
        s = teacher.spec
        super().__init__(teacher, 2 * s.hidden_size, teacher.scales[1:].flatten())
        self.token_norm, self.state_norm, self.norm = (nn.RMSNorm(s.hidden_size, s.final_norm.eps) for _ in range(3))
        self.head = nn.Parameter(teacher.head * teacher.scales[0] / 2)

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        (config, tensors), ids = self._common("midlayer"), self.teacher.token_ids
        tensors |= {
            "midlayer.input_layernorm.weight": self.token_norm.weight,
            "midlayer.hidden_norm.weight": self.state_norm.weight,
            "norm.weight": self.norm.weight,
            "lm_head.weight": self.head,
            "d2t": ids - torch.arange(len(ids), device=ids.device),
            "t2d": torch.isin(torch.arange(self.teacher.spec.vocab_size, device=ids.device), ids),
        }
        return config | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(ids)}, tensors

    def _read(self, batch: Batch) -> Tensor:
        states: Tensor = self.fc(batch.taps / self._input_scales)
        return states

    def _enter(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([self.token_norm(tokens), self.state_norm(states)], 2), states

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.norm(states) @ self.head.T
        return logits
