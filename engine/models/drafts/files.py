"""Finds a draft model's or heads' files, and checks that they go with the target. It imports no torch."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tune.engine.config.model import ModelConfig
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.models.drafts import mtp_spec
from tune.engine.models.families import llama
from tune.engine.models.loading import checkpoint_files, checkpoints, hub, pooling
from tune.engine.models.spec.fallback import FallbackSpec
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

    folder: Path | None  # for MTP, the target's checkpoint, which random weights may lack
    config: dict[str, Any]
    parameters: int
    spec: ModelSpec | None  # of its layers; Medusa has none


def fetch(config: EngineConfig) -> Path | None:
    """Downloads all that an engine needs, and returns the path of the target's checkpoint."""
    folder = hub.locate(config.model, weights=False)
    # These may refuse, before the weights come.
    target = hub.model_spec(config.model, folder)
    pooling.read(folder, target, config.model.default_prompt)
    if isinstance(target, FallbackSpec):
        target.check_settings(config)
    if config.speculative.method == "mtp":
        _read_mtp(config.model, target, folder, weights=False)
    folder = hub.locate(config.model)
    locate(config)
    return folder


def locate(config: EngineConfig, *, weights: bool = True) -> Path | None:
    """Returns the path of `speculative.model`, which it downloads if need be; or None if there is no such model."""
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
    """Reads the config of what drafts for the target, and refuses one that does not go with it."""
    if config.speculative.method == "mtp":
        return _read_mtp(config.model, target, target_folder, weights=weights)
    folder = locate(config, weights=weights)
    if not folder:
        return None
    method = config.speculative.method
    name = f"speculative.model: {config.speculative.model}"
    is_model = method == "draft"
    values = checkpoints.at(folder).config(name, {}) if is_model else checkpoint_files.read_json(folder / "config.json")
    version = values.get(HEADS_VERSION_KEY, HEADS_VERSION)
    if str(version) != str(HEADS_VERSION):
        raise ConfigError(f"{name} has format version {version!r:.20}; upgrade tune")
    if method == "eagle":  # the speculators library keeps the layer's settings apart
        values |= HfConfig(values, source=name).section("transformer_layer_config").values
    sizes = {"vocab_size": target.vocab_size}
    if not is_model:
        sizes["hidden_size"] = target.hidden_size
    for key, size in sizes.items():
        if values.get(key, size) != size:
            raise ConfigError(f"{name} has a {key} of {values[key]!r:.20} and the model {size}, so it is for another")

    spec = None
    if is_model:
        spec = _draft_model_spec(ModelConfig(name=name, dtype=config.model.dtype), folder, target_folder)
        parameters = spec.parameters
    elif method == "eagle":
        spec = _eagle_spec(sizes | values, name, target)
        parameters = _eagle_parameters(values, name, spec)
    else:
        parameters = _medusa_parameters(values, name, target, config.speculative.num_speculative_tokens)
    return DraftFiles(folder=folder, config=values, parameters=parameters, spec=spec)


def weight_files(path: Path) -> list[Path]:
    """Returns all that may hold a draft's weights, whatever the method."""
    return sorted({*checkpoints.at(path).weight_files(), *(path / name for name in HEAD_FILES if path.is_dir())})


def _read_mtp(settings: ModelConfig, target: ModelSpec, folder: Path | None, *, weights: bool) -> DraftFiles:
    values = hub.read_config(settings, folder)
    spec = mtp_spec.read(values, target, settings.name)
    if folder and settings.load_format != "dummy":
        if not folder.is_dir():
            raise mtp_spec.lacks_layers(settings.name, "they are not read from a GGUF")
        if weights and _surely_lacks(folder, spec.stored_projection):
            raise mtp_spec.lacks_layers(settings.name, f"its checkpoint lacks {spec.stored_projection}.weight")
    return DraftFiles(folder=folder, config=values, parameters=spec.parameters, spec=spec)


def _surely_lacks(folder: Path, module: str) -> bool:
    """Looks at the headers of safetensors, to refuse before the target loads. Other files are left to the loader."""
    with contextlib.suppress(OSError, SafetensorError):
        for file in checkpoint_files.weight_files(folder):
            with safe_open(file, "numpy") as tensors:
                if any(name.startswith(f"{module}.") for name in tensors.keys()):  # noqa: SIM118
                    return False
        return True
    return False


def _draft_model_spec(settings: ModelConfig, path: Path, target_path: Path | None) -> ModelSpec:
    checkpoint = checkpoints.at(path)
    spec = checkpoint.spec(settings)
    if not spec.has_head:
        raise ConfigError(f"{settings.name} only embeds or classifies, so it cannot draft")
    if spec.has_state:
        raise ConfigError(
            f"{settings.name} has recurrent layers, so it cannot draft; use another method, such as ngram"
        )
    own = checkpoint.token_ids()
    targets = checkpoints.at(target_path).token_ids() if target_path else None
    # One format counts added tokens in, and another does not.
    if own and targets and not (own.items() <= targets.items() or targets.items() <= own.items()):
        raise ConfigError(f"{settings.name} has another vocabulary than the model: their tokenizers differ")
    return spec


def _eagle_spec(values: dict[str, Any], name: str, target: ModelSpec) -> ModelSpec:
    for key in ("num_hidden_layers", "num_attention_heads", "intermediate_size"):
        _count(values, name, key)  # or a Llama's defaults would be taken for the heads' sizes
    settings = HfConfig(values, source=name)
    settings.require(norm_before_fc=False, fc_norm=False, norm_output=False, target_hidden_size=target.hidden_size)
    return llama.read(settings)


def _eagle_parameters(values: dict[str, Any], name: str, spec: ModelSpec) -> int:
    size = spec.hidden_size
    parameters = spec.layer_weights() + 2 * size * size  # with fc
    if values.get("draft_vocab_size"):  # EAGLE-3 has a head, a third part in fc, and attention with twice the inputs
        attention = spec.layers[0].attention
        assert attention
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
