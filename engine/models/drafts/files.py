"""Finds a draft model's or heads' files, and checks that they go with the target. It imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tune.engine.config.schema import EngineConfig, ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models import families
from tune.engine.models.families import llama
from tune.engine.models.loading import checkpoint_files, hub, pooling
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig

# In order of preference.
HEAD_FILES = ("model.safetensors", "medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")
HEADS_VERSION_KEY, HEADS_VERSION = "tune_heads_version", 1  # in the config.json that `tune train-draft` writes


@dataclass(frozen=True)
class DraftFiles:
    folder: Path
    config: dict[str, Any]
    parameters: int
    shape: Architecture | None  # of its layers; Medusa has none


def fetch(config: EngineConfig) -> Path | None:
    """Downloads all that an engine needs, and returns the target's folder."""
    folder = hub.locate(config.model, weights=False)
    # This may refuse, before the weights come.
    pooling.read(folder, hub.architecture(config.model, folder), config.model.default_prompt)
    folder = hub.locate(config.model)
    locate(config)
    return folder


def locate(config: EngineConfig, *, weights: bool = True) -> Path | None:
    settings = config.speculative
    if not settings.has_model or not settings.model:
        return None
    source = ModelConfig(name=settings.model, revision=settings.revision, load_format=config.model.load_format)
    try:
        if settings.method == "draft":
            return hub.locate(source, weights=weights)
        return hub.locate_one_of(source, HEAD_FILES if weights else ())
    except ConfigError as error:
        advice = ". `tune train-draft` trains heads." * (settings.method != "draft" and "no folder" in str(error))
        raise ConfigError(f"speculative.model: {str(error).removeprefix('model.name: ')}{advice}") from None


def read(config: EngineConfig, target: Architecture, target_folder: Path | None, *, weights: bool) -> DraftFiles | None:
    if not (folder := locate(config, weights=weights)):
        return None
    method, values = config.speculative.method, checkpoint_files.read_json(folder / "config.json")
    name = f"speculative.model: {config.speculative.model}"
    if str(version := values.get(HEADS_VERSION_KEY, HEADS_VERSION)) != str(HEADS_VERSION):
        raise ConfigError(f"{name} has format version {version!r:.20}; upgrade tune")
    if method == "eagle":  # the speculators library keeps the layer's settings apart
        values |= HfConfig(values, source=name).section("transformer_layer_config").values
    sizes = {"vocab_size": target.vocab_size} | ({} if method == "draft" else {"hidden_size": target.width})
    for key, size in sizes.items():
        if values.get(key, size) != size:
            raise ConfigError(f"{name} has a {key} of {values[key]!r:.20} and the model {size}, so it is for another")
    if method == "medusa":
        heads = _count(values, name, "medusa_num_heads", "num_heads")
        layers = _count(values, name, "medusa_num_layers", "num_hidden_layers")
        used = min(heads, config.speculative.num_speculative_tokens)
        return DraftFiles(folder, values, used * target.width * (layers * target.width + target.vocab_size), None)
    if method == "draft":
        if not (own := families.read(values, name=name)).has_head:
            raise ConfigError(f"{name} only embeds, so it cannot draft")
        vocabularies = [_vocabulary(each) for each in (folder, target_folder or folder)]
        if None not in vocabularies and vocabularies[0] != vocabularies[1]:
            raise ConfigError(f"{name} has another vocabulary than the model: their tokenizer.json files differ")
        return DraftFiles(folder, values, own.parameters, own)
    for key in ("num_hidden_layers", "num_attention_heads", "intermediate_size"):
        _count(values, name, key)  # a Llama's defaults are no heads' sizes
    settings = HfConfig(sizes | values, source=name)
    settings.require(norm_before_fc=False, fc_norm=False, norm_output=False, target_hidden_size=target.width)
    own = llama.read(settings)
    head = _count(values, name, "draft_vocab_size") if values.get("draft_vocab_size") else 0
    # EAGLE-3 has a head, a third part in fc, and attention with twice the inputs.
    more = head + own.width + (own.heads + 2 * own.kv_heads) * own.head_size if head else 0
    return DraftFiles(folder, values, own.layer_parameters + own.width * (2 * own.width + more), own)


def weight_files(folder: Path) -> list[Path]:
    """Returns all that may hold a draft's weights, whatever the method."""
    return sorted({*checkpoint_files.weight_files(folder), *(folder / name for name in HEAD_FILES)})


def _count(values: dict[str, Any], name: str, *keys: str) -> int:
    count = next((values[key] for key in keys if key in values), None)
    if type(count) is not int or count < 1:
        raise ConfigError(f"{name} needs a positive {keys[0]} in its config.json; is speculative.method right?")
    return count


def _vocabulary(folder: Path) -> object:
    file = folder / "tokenizer.json"
    model = checkpoint_files.read_json(file).get("model") if file.is_file() else None
    return model.get("vocab") if isinstance(model, dict) else None
