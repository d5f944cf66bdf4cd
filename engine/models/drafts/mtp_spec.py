"""Describes the layers for multi-token prediction (MTP) that a checkpoint has beside its model. It imports no torch.

In every family, an MTP module projects a token's embedding and the state before it, each normalised, into one state.
That goes through a layer like the model's own, a norm, and the model's head. Only the tensors' names differ.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.stored.checkpoint import CheckpointQuantization
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.quantization import Readers
from tune.engine.models.spec.shard import Shard
from tune.engine.models.spec.sublayer import Matrices, MatrixShape
from tune.engine.models.spec.tensor_names import slices_of
from tune.kernels.quantized.format import WeightFormat

# The names under which the modules around the layers are loaded.
TOKEN_NORM = "model.draft.token_norm"
STATE_NORM = "model.draft.state_norm"
PROJECTION = "model.draft.fc"
FINAL_NORM = "model.draft.last_norm"

_NUM_NORMS = 3
_QUANTIZED_TENSOR = re.compile(r"\.(weight_\w+|qweight)$|_scale")


class _Layout(NamedTuple):
    """The first MTP module of a family's checkpoints."""

    layers: tuple[LayerSpec, ...]  # only the first has a cache
    stored_layers: tuple[str, ...]  # the name of each
    stored_modules: dict[str, str]  # the names of the modules around them, by those that they are loaded under
    copies: tuple[str, ...] = ()  # of the model's embedding and head, which are not loaded again


@dataclass(frozen=True, kw_only=True)
class MtpSpec(ModelSpec):
    """An MTP module, as a model of its own layers. It borrows the target's embedding and head."""

    layer_names: tuple[str, ...]  # numbered on after the target's
    stored_projection: str  # the checkpoint's name for a module that it must have
    extended_target: ModelSpec  # the target with these layers appended, whose names keep only the module's tensors

    @property
    def parameters(self) -> int:
        size = self.hidden_size
        around_layers = 2 * size * size + _NUM_NORMS * self.final_norm.parameters(size)
        return around_layers + sum(layer.parameters(size) for layer in self.layers)

    def matrices_on(self, shard: Shard) -> list[Matrices]:
        found = [Matrices(PROJECTION, MatrixShape(self.hidden_size, 2 * self.hidden_size))]
        for name, layer in zip(self.layer_names, self.stage_layers(shard), strict=True):
            found += [each._replace(name=f"{name}.{each.name}") for each in layer.matrices(self.hidden_size)]
        return found


@dataclass(frozen=True, kw_only=True)
class _MtpQuantization:
    """The target's quantization, as it applies to an MTP module. It implements `StoredQuantization`."""

    of_target: CheckpointQuantization  # for the extended target
    stored_layers: Mapping[str, str]  # by the names that they are loaded under
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.of_target.name

    def format_of(self, weight_name: str) -> WeightFormat | None:
        for loaded, stored in self.stored_layers.items():
            if weight_name.startswith(f"{loaded}."):
                return self.of_target.format_of(stored + weight_name.removeprefix(loaded))
        return None

    def assemble(self, stored: Readers) -> Readers:
        """Many quantized checkpoints leave the whole module wide."""
        own = (name for name in stored if slices_of(name, self.of_target.model))
        return self.of_target.assemble(stored) if any(map(_QUANTIZED_TENSOR.search, own)) else stored


def read(values: Mapping[str, Any], target: ModelSpec, name: str) -> MtpSpec:
    """Returns the MTP module of the model `name`, given its config.json. Refuses a model that has none."""
    config = HfConfig(values)
    model_type = str(config.get("model_type"))
    if model_type not in _FAMILIES:
        raise lacks_layers(name, f"its model_type is {model_type:.60}, and they are read from {', '.join(_FAMILIES)}")
    if "text_config" in values:
        config = config.text_side()
    count_key, default_count, read_layout = _FAMILIES[model_type]
    if not config.size(count_key, default_count, least=0):
        raise lacks_layers(name, f"its {count_key} is 0")
    return _spec(read_layout(config, target), target)


def lacks_layers(name: str, why: str) -> ConfigError:
    return ConfigError(
        f"speculative.method=mtp needs layers for multi-token prediction, and {name} has none that can be used: {why}. "
        "Use another method, such as ngram."
    )


def _spec(layout: _Layout, target: ModelSpec) -> MtpSpec:
    layer_names = tuple(f"model.layers.{target.num_layers + index}" for index in range(len(layout.layers)))
    stored_layers = dict(zip(layer_names, layout.stored_layers, strict=True))
    stored_names = layout.stored_modules | stored_layers
    kept = "|".join(re.escape(f"{stored}.") for stored in stored_names.values())
    renames = [(rf"^(?!{kept}).*", ""), *((rf"^{re.escape(copy)}\..*", "") for copy in layout.copies)]
    renames += [(rf"^{re.escape(stored)}\.", f"{loaded}.") for loaded, stored in stored_names.items()]
    # The family's own renames apply within the layers, but for the one by which the target drops them.
    renames += [each for each in target.names.renames if re.sub(*each, f"{layer_names[0]}.weight")]
    extended = replace(
        target, layers=target.layers + layout.layers, names=replace(target.names, renames=tuple(renames))
    )
    quantization = None
    if isinstance(target.quantization, CheckpointQuantization):
        of_target = replace(target.quantization, model=extended)
        quantization = _MtpQuantization(of_target=of_target, stored_layers=stored_layers)
    shared = {each.name: getattr(target, each.name) for each in fields(ModelSpec)}
    shared.update(layers=layout.layers, quantization=quantization)
    return MtpSpec(
        **shared,
        layer_names=layer_names,
        stored_projection=layout.stored_modules[PROJECTION],
        extended_target=replace(extended, quantization=quantization),
    )


def _qwen(config: HfConfig, target: ModelSpec) -> _Layout:
    config.require(mtp_use_dedicated_embeddings=False)
    feed_forward = next((layer.moe for layer in target.layers if layer.moe), target.layers[-1].feed_forward)
    layer = replace(_layer_with(config, target, "attention"), feed_forward=feed_forward)
    modules = {TOKEN_NORM: "pre_fc_norm_embedding", STATE_NORM: "pre_fc_norm_hidden", PROJECTION: "fc"}
    return _Layout((layer,), ("mtp.layers.0",), _within("mtp", modules | {FINAL_NORM: "norm"}))


def _deepseek(config: HfConfig, target: ModelSpec) -> _Layout:
    stored = f"model.layers.{target.num_layers}"
    modules = {TOKEN_NORM: "enorm", STATE_NORM: "hnorm", PROJECTION: "eh_proj", FINAL_NORM: "shared_head.norm"}
    copies = (f"{stored}.embed_tokens", f"{stored}.shared_head.head")
    return _Layout(target.layers[-1:], (stored,), _within(stored, modules), copies)


def _nemotron(config: HfConfig, target: ModelSpec) -> _Layout:
    config.require(mtp_hybrid_override_pattern="*E")
    if config.items("mtp_layers_block_type") != ["attention", "moe"]:
        config.require(mtp_layers_block_type=["full_attention", "moe"])
    layers = (_layer_with(config, target, "attention"), _layer_with(config, target, "moe"))
    modules = {TOKEN_NORM: "0.enorm", STATE_NORM: "0.hnorm", PROJECTION: "0.eh_proj", FINAL_NORM: "1.final_layernorm"}
    return _Layout(layers, ("mtp.layers.0", "mtp.layers.1"), _within("mtp.layers", modules))


def _layer_with(config: HfConfig, target: ModelSpec, part: Literal["attention", "moe"]) -> LayerSpec:
    layer = next((each for each in target.layers if getattr(each, part)), None)
    return layer or config.refuse(f"it has no {part} layer, from which multi-token prediction takes its sizes")


def _within(parent: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {loaded: f"{parent}.{stored}" for loaded, stored in modules.items()}


# By model_type: the setting that counts its MTP modules, that setting's default, and its layout.
_FAMILIES: dict[str, tuple[str, int, Callable[[HfConfig, ModelSpec], _Layout]]] = {
    "deepseek_v3": ("num_nextn_predict_layers", 1, _deepseek),
    "glm4_moe": ("num_nextn_predict_layers", 1, _deepseek),
    "kimi_k2": ("num_nextn_predict_layers", 0, _deepseek),
    "nemotron_h": ("num_nextn_predict_layers", 0, _nemotron),
    "qwen3_5": ("mtp_num_hidden_layers", 1, _qwen),
    "qwen3_5_moe": ("mtp_num_hidden_layers", 1, _qwen),
    "qwen3_5_moe_text": ("mtp_num_hidden_layers", 1, _qwen),
    "qwen3_5_text": ("mtp_num_hidden_layers", 1, _qwen),
    "qwen3_next": ("num_nextn_predict_layers", 1, _qwen),
}
