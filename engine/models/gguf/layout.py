"""Finds each weight of a model among a GGUF's tensors, and refuses a file that has too few, too many or other shapes.

It needs only the header, so a bad file is refused before any memory is taken.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from gguf import GGMLQuantizationType

from tune.engine.errors import ConfigError
from tune.engine.models.gguf import config, formats
from tune.engine.models.gguf.header import TensorInfo
from tune.engine.models.gguf.split_set import SplitSet
from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec, MoeSpec
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.sublayer import NormSpec

_MOST_WEIGHTS = 1 << 18  # counting each expert's


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where one weight lies: in consecutive rows of a tensor. A vector's rows are its elements."""

    tensor: TensorInfo
    shape: tuple[int, ...]
    first_row: int = 0
    # llama.cpp rotates a Llama's neighbouring dimensions, and so the converter interleaves the halves of each head.
    interleaved_head_size: int = 0
    gain_offset: float = 0.0  # that the converter has added
    scale: tuple[TensorInfo, int] | None = None  # a tensor, and the element of it that multiplies this weight


def locations_of(file: SplitSet, model: ModelSpec) -> dict[str, Location]:
    """Returns all the model's weights, by their names in a Llama."""
    return _Finder(file, model).find_all()


class _Finder:
    """Walks through a model's spec, and crosses off the tensors that it finds.

    In its methods, `name` is a module's name in a Llama, and `stored` is that in the file.
    """

    def __init__(self, file: SplitSet, model: ModelSpec) -> None:
        self._file = file
        self._model = model
        self._width = model.hidden_size
        self._found: dict[str, Location] = {}
        self._left = file.tensors.keys() - {config.ROPE_FACTORS, *config.LONG_ROPE_FACTORS.values()}

    def find_all(self) -> dict[str, Location]:
        model = self._model
        self._matrices("token_embd", {"model.embed_tokens": model.vocab_size}, self._width)
        if not model.tied:
            self._matrices("output", {"lm_head": model.vocab_size}, self._width)
        if rows := model.embedding.learned_positions:
            self._matrices("position_embd", {"model.embed_positions": rows}, self._width)
        if rows := model.embedding.token_types:
            self._matrices("token_types", {"model.embed_types": rows}, self._width)
        if model.embedding.norm:
            self._norm("token_embd_norm", "model.embed_norm", model.embedding.norm)
        for index, layer in enumerate(model.layers):
            self._layer(index, layer)
        self._norm(self._norm_before(model.num_layers), "model.norm", model.final_norm)
        if self._left:
            names = ", ".join(f"{name!r:.80}" for name in sorted(self._left)[:5])
            more = f" and {len(self._left) - 5} more" if len(self._left) > 5 else ""
            raise ConfigError(f"{self._file.path} has tensors that the model does not use: {names}{more}")
        return self._found

    def _norm_before(self, index: int) -> str:
        """Returns the stored name of the norm before a layer, or after the last. BERT's end the layer before."""
        if self._file.architecture == "bert":
            return f"blk.{index - 1}.layer_output_norm" if index else "token_embd_norm"
        return f"blk.{index}.attn_norm" if index < self._model.num_layers else "output_norm"

    def _layer(self, index: int, layer: LayerSpec) -> None:
        stored = f"blk.{index}"
        name = f"model.layers.{index}"
        norms = {"attn_output_norm" if self._file.architecture == "bert" else "ffn_norm": "post_attention"}
        if layer.has_output_norms:
            norms = {
                "post_attention_norm": "post_attention",
                "ffn_norm": "pre_feedforward",
                "post_ffw_norm": "post_feedforward",
            }
        self._norm(self._norm_before(index), f"{name}.input_layernorm", layer.norm)
        for stored_norm, norm in norms.items():
            self._norm(f"{stored}.{stored_norm}", f"{name}.{norm}_layernorm", layer.norm)
        assert layer.attention and layer.feed_forward
        self._attention(stored, f"{name}.self_attn", layer.attention)
        if isinstance(layer.feed_forward, MoeSpec):
            self._experts(stored, f"{name}.mlp", layer.feed_forward)
        else:
            self._mlp(stored, f"{name}.mlp", layer.feed_forward)

    def _attention(self, stored: str, name: str, spec: AttentionSpec) -> None:
        queries = spec.heads * spec.head_size
        keys = spec.kv_heads * spec.head_size
        sizes = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        interleaved = {}
        if self._file.architecture == "llama":
            interleaved = dict.fromkeys((f"{name}.q_proj", f"{name}.k_proj"), spec.head_size)
        tensors = {f"{stored}.attn_{part}": {each: sizes[each]} for part, each in zip("qkv", sizes, strict=True)}
        if self._has(f"{stored}.attn_qkv"):
            tensors = {f"{stored}.attn_qkv": sizes}
        for tensor, outputs in tensors.items():
            self._matrices(tensor, outputs, self._width, bias=spec.qkv_bias, interleaved=interleaved)
        self._matrices(f"{stored}.attn_output", {f"{name}.o_proj": self._width}, queries, bias=spec.output_bias)
        if spec.qk_norm:
            for part in "qk":
                self._norm(f"{stored}.attn_{part}_norm", f"{name}.{part}_norm", spec.qk_norm, spec.head_size)

    def _mlp(self, stored: str, name: str, spec: MlpSpec) -> None:
        size = spec.intermediate_size
        up = {f"{name}.up_proj": size}
        gate = {f"{name}.gate_proj": size}
        if self._file.architecture == "phi3":
            up = gate | up
        elif spec.gated:
            self._matrices(f"{stored}.ffn_gate", gate, self._width, bias=spec.bias)
        self._matrices(f"{stored}.ffn_up", up, self._width, bias=spec.bias)
        self._matrices(f"{stored}.ffn_down", {f"{name}.down_proj": self._width}, size, bias=spec.bias)

    def _experts(self, stored: str, name: str, spec: MoeSpec) -> None:
        size = spec.expert.intermediate_size
        self._matrices(f"{stored}.ffn_gate_inp", {f"{name}.gate": spec.experts}, self._width)
        shapes = {"gate": (size, self._width), "up": (size, self._width), "down": (self._width, size)}
        for part, (outputs, inputs) in shapes.items():
            module = f"{stored}.ffn_{part}"
            names = [f"{name}.experts.{expert}.{part}_proj" for expert in range(spec.experts)]
            if self._has(f"{module}.0"):  # early Mixtral files have a tensor for each expert
                for expert, own in enumerate(names):
                    self._matrices(f"{module}.{expert}", {own: outputs}, inputs)
            else:
                self._matrices(f"{module}_exps", dict.fromkeys(names, outputs), inputs, experts=spec.experts)

    def _matrices(
        self,
        stored: str,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        experts: int = 1,
        interleaved: Mapping[str, int] | None = None,
    ) -> None:
        """Finds the matrices that lie one after another in one tensor. `outputs` maps their names to their rows."""
        rows = sum(outputs.values()) // experts
        weight = self._take(f"{stored}.weight", experts, rows, inputs)
        biases = self._take_vector(f"{stored}.bias", rows) if bias else None
        scales = self._take_scales(stored, weight, experts)
        first_row = 0
        for name, count in outputs.items():
            head_size = (interleaved or {}).get(name, 0)
            self._found[f"{name}.weight"] = Location(
                tensor=weight,
                shape=(count, inputs),
                first_row=first_row,
                interleaved_head_size=head_size,
                scale=(scales, first_row // rows) if scales else None,
            )
            if biases:
                self._found[f"{name}.bias"] = Location(
                    tensor=biases, shape=(count,), first_row=first_row, interleaved_head_size=head_size
                )
            first_row += count
        if len(self._found) > _MOST_WEIGHTS:
            self._refuse("it has more experts than any model")

    def _take_scales(self, stored: str, weight: TensorInfo, experts: int) -> TensorInfo | None:
        """NVFP4 has its second level of scales in a tensor of its own. That of the activations is not needed."""
        if weight.type != GGMLQuantizationType.NVFP4:
            return None
        self._left.discard(f"{stored}.input_scale")
        return self._take_vector(f"{stored}.scale", experts) if f"{stored}.scale" in self._file.tensors else None

    def _norm(self, stored: str, name: str, spec: NormSpec, size: int | None = None) -> None:
        shape = (size or self._width,)
        gains = self._take_vector(f"{stored}.weight", *shape)
        self._found[f"{name}.weight"] = Location(tensor=gains, shape=shape, gain_offset=spec.gain_offset)
        if spec.kind == "layer":
            self._found[f"{name}.bias"] = Location(tensor=self._take_vector(f"{stored}.bias", *shape), shape=shape)

    def _has(self, stored: str) -> bool:
        return f"{stored}.weight" in self._file.tensors

    def _take_vector(self, name: str, size: int) -> TensorInfo:
        tensor = self._take(name, size)
        if tensor.type not in formats.FLOATS:
            self._refuse(f"its tensor {name} is {tensor.type.name}, and a vector must be floats")
        return tensor

    def _take(self, name: str, *shape: int) -> TensorInfo:
        tensor = self._file.tensors.get(name)
        if not tensor:
            self._refuse(f"it lacks the tensor {name}")
        if _squeezed(tensor.shape) != _squeezed(shape):
            self._refuse(f"its tensor {name} has the shape {tensor.shape}, but its settings imply {_squeezed(shape)}")
        if not formats.can_load(tensor.type):
            raise ConfigError(
                f"the tensor {name} in {self._file.path} is {tensor.type.name}, which cannot be loaded; "
                "use another type, such as Q4_K_M"
            )
        self._left.discard(name)
        return tensor

    def _refuse(self, why: str) -> NoReturn:
        self._file.metadata.refuse(why)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drops leading sizes of 1, as llama-quantize does."""
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))
