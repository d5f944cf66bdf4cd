"""Finds a draft model's or heads' files, and checks that they go with the target. It imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tune.engine.config.schema import EngineConfig, ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models import families
from tune.engine.models.families import llama
from tune.engine.models.loading import checkpoint_files, hub, pooling
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import ModelSpec

# In order of preference.
HEAD_FILES = ("model.safetensors", "medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")
# In the config.json that `tune train-draft` writes:
HEADS_VERSION_KEY = "tune_heads_version"
HEADS_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class DraftFiles:
    """A draft model or heads, as far as they are known before their weights are loaded."""

    folder: Path
    config: dict[str, Any]
    parameters: int
    spec: ModelSpec | None  # of its layers; Medusa has none


def fetch(config: EngineConfig) -> Path | None:
    """Downloads all that an engine needs, and returns the target's folder."""
    folder = hub.locate(config.model, weights=False)
    # This may refuse, before the weights come.
    pooling.read(folder, hub.model_spec(config.model, folder), config.model.default_prompt)
    folder = hub.locate(config.model)
    locate(config)
    return folder


def locate(config: EngineConfig, *, weights: bool = True) -> Path | None:
    """Returns the folder of `speculative.model`, which it downloads if need be; or None if there is no such model."""
    settings = config.speculative
    if not settings.has_model or not settings.model:
        return None
    source = ModelConfig(name=settings.model, revision=settings.revision, load_format=config.model.load_format)
    try:
        if settings.method == "draft":
            return hub.locate(source, weights=weights)
        return hub.locate_one_of(source, HEAD_FILES if weights else ())
    except ConfigError as error:
        lacks_heads = settings.method != "draft" and isinstance(error, hub.NoSuchFolder)
        advice = ". `tune train-draft` trains heads." if lacks_heads else ""
        raise ConfigError(f"speculative.model: {str(error).removeprefix('model.name: ')}{advice}") from None


def read(config: EngineConfig, target: ModelSpec, target_folder: Path | None, *, weights: bool) -> DraftFiles | None:
    """Reads the config of `speculative.model`, and refuses one that does not go with the target."""
    folder = locate(config, weights=weights)
    if not folder:
        return None
    method = config.speculative.method
    name = f"speculative.model: {config.speculative.model}"
    values = checkpoint_files.read_json(folder / "config.json")
    version = values.get(HEADS_VERSION_KEY, HEADS_VERSION)
    if str(version) != str(HEADS_VERSION):
        raise ConfigError(f"{name} has format version {version!r:.20}; upgrade tune")
    if method == "eagle":  # the speculators library keeps the layer's settings apart
        values |= HfConfig(values, source=name).section("transformer_layer_config").values
    sizes = {"vocab_size": target.vocab_size}
    if method != "draft":
        sizes["hidden_size"] = target.hidden_size
    for key, size in sizes.items():
        if values.get(key, size) != size:
            raise ConfigError(f"{name} has a {key} of {values[key]!r:.20} and the model {size}, so it is for another")

    spec = None
    if method == "draft":
        spec = _draft_model_spec(values, name, folder, target_folder)
        parameters = spec.parameters
    elif method == "eagle":
        spec = _eagle_spec(sizes | values, name, target)
        parameters = _eagle_parameters(values, name, spec)
    else:
        parameters = _medusa_parameters(values, name, target, config.speculative.num_speculative_tokens)
    return DraftFiles(folder=folder, config=values, parameters=parameters, spec=spec)


def weight_files(folder: Path) -> list[Path]:
    """Returns all that may hold a draft's weights, whatever the method."""
    return sorted({*checkpoint_files.weight_files(folder), *(folder / name for name in HEAD_FILES)})


def _draft_model_spec(values: dict[str, Any], name: str, folder: Path, target_folder: Path | None) -> ModelSpec:
    spec = families.read(values, name=name)
    if not spec.has_head:
        raise ConfigError(f"{name} only embeds, so it cannot draft")
    vocabularies = [_vocabulary(each) for each in (folder, target_folder or folder)]
    if None not in vocabularies and vocabularies[0] != vocabularies[1]:
        raise ConfigError(f"{name} has another vocabulary than the model: their tokenizer.json files differ")
    return spec


def _eagle_spec(values: dict[str, Any], name: str, target: ModelSpec) -> ModelSpec:
    for key in ("num_hidden_layers", "num_attention_heads", "intermediate_size"):
        _count(values, name, key)  # or a Llama's defaults would be taken for the heads' sizes
    settings = HfConfig(values, source=name)
    settings.require(norm_before_fc=False, fc_norm=False, norm_output=False, target_hidden_size=target.hidden_size)
    return llama.read(settings)


def _eagle_parameters(values: dict[str, Any], name: str, spec: ModelSpec) -> int:
    size = spec.hidden_size
    parameters = spec.layer_parameters() + 2 * size * size  # with fc
    if values.get("draft_vocab_size"):  # EAGLE-3 has a head, a third part in fc, and attention with twice the inputs
        attention = spec.layers[0].mixer
        qkv_size = (attention.heads + 2 * attention.kv_heads) * attention.head_size
        parameters += size * (_count(values, name, "draft_vocab_size") + size + qkv_size)
    return parameters


def _medusa_parameters(values: dict[str, Any], name: str, target: ModelSpec, max_drafts: int) -> int:
    heads = _count(values, name, "medusa_num_heads", "num_heads")
    layers = _count(values, name, "medusa_num_layers", "num_hidden_layers")
    return min(heads, max_drafts) * target.hidden_size * (layers * target.hidden_size + target.vocab_size)


def _count(values: dict[str, Any], name: str, *keys: str) -> int:
    count = next((values[key] for key in keys if key in values), None)
    if type(count) is not int or count < 1:
        raise ConfigError(f"{name} needs a positive {keys[0]} in its config.json; is speculative.method right?")
    return count


def _vocabulary(folder: Path) -> object:
    file = folder / "tokenizer.json"
    model = checkpoint_files.read_json(file).get("model") if file.is_file() else None
    return model.get("vocab") if isinstance(model, dict) else None
