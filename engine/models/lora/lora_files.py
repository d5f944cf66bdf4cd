"""Finds a PEFT adapter, and checks that it fits the model. It imports no torch."""

import functools
import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tune.engine.config.model import ModelConfig
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.models.download import cache
from tune.engine.models.download.client import ModelUnavailable
from tune.engine.models.gguf import file_names
from tune.engine.models.loading import checkpoint_files, hub
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.tensor_names import TensorSlice, slices_of
from tune.engine.protocol import Adapter

CONFIG_FILE = checkpoint_files.ADAPTER_CONFIG
WEIGHTS_FILE = "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# PEFT options that change what an adapter computes, or what it is added to.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "kasa_config",
)
# Initialisations that change the base weights, so that the adapter fits only the changed model.
_ALTERS_THE_MODEL = re.compile("pissa|olora|corda|loftq|lora_ga|astra")


@dataclass(frozen=True)
class LoraWeights:
    """How an adapter changes one projection: by scale × up × down."""

    down: str  # the names of its tensors
    up: str
    part: TensorSlice  # of up
    scale: float


def resolve_all(config: EngineConfig, folder: Path | None) -> dict[str, Adapter]:
    """Returns the recipe's adapters by name, after downloading and checking them. `folder` is the model's."""
    found = {}
    for name, source in config.lora.adapters.items():
        try:
            found[name] = resolve(source, hub.model_spec(config.model, folder), config.lora.max_lora_rank)
        except (ConfigError, ModelUnavailable) as error:
            raise type(error)(f"lora.adapters.{name}: {str(error).removeprefix('model.name: ')}") from None
    return found


def resolve(source: str, model: ModelSpec, max_rank: int) -> Adapter:
    """Finds or downloads an adapter, and checks it against the model."""
    folder = _locate(source, "main")
    targets_of(folder, model, max_rank)
    commit = cache.commit_of(folder)
    stamp = _stamp(folder)
    base_model = str(checkpoint_files.read_json(folder / CONFIG_FILE).get("base_model_name_or_path") or "")
    return Adapter(
        source=source if commit else str(folder),
        revision=commit or "main",
        stamp=stamp,
        digest=_digest(folder, stamp),
        base_model=base_model,
    )


def notes_on(adapters: Mapping[str, Adapter], model_name: str, folder: Path | None) -> list[str]:
    """Returns warnings for the user. An adapter fits any model of the same sizes, but works only on its own base."""
    notes = [
        f"The adapter {name} was trained on {adapter.base_model!r:.200}, and is served on {model_name!r}."
        for name, adapter in adapters.items()
        if adapter.base_model and not _is_same_model(adapter.base_model, model_name)
    ]
    is_listed = any(Path(adapter.source) == folder or adapter.source == model_name for adapter in adapters.values())
    if folder and (folder / CONFIG_FILE).is_file() and not is_listed:
        notes.append(f"{model_name} also holds a LoRA adapter, which applies only if lora.adapters lists it.")
    return notes


def _is_same_model(one: str, other: str) -> bool:
    """Compares two models' names. A path counts by its last name, since the model may have moved."""
    if hub.is_gguf(other):  # whoever converted it has added its type to the name
        return file_names.without_type(Path(other.partition(":")[0]).name).lower() == Path(one).name.lower()
    names = [
        re.sub(r".*/models--(.+?)--(.+?)/snapshots/.*", r"\1/\2", each).rstrip("/").lower() for each in (one, other)
    ]
    if any(hub.is_a_path(name) or "/" not in name for name in names) or Path(other).is_dir():
        names = [Path(name).name for name in names]
    return names[0] == names[1]


def folder_of(adapter: Adapter) -> Path:
    """Finds a resolved adapter again, in a worker. That may be on another machine, and the files may have changed."""
    folder = _locate(adapter.source, adapter.revision)
    stamp = _stamp(folder)
    if stamp != adapter.stamp and _digest(folder, stamp) != adapter.digest:
        raise ConfigError("its files have changed; `tune up` takes the new ones")
    return folder


def targets_of(folder: Path, model: ModelSpec, max_rank: int) -> dict[str, LoraWeights]:
    """Returns what an adapter changes, by the projection's name in a Llama. It refuses one that does not fit."""
    config = HfConfig(checkpoint_files.read_json(folder / CONFIG_FILE), source=f"its {CONFIG_FILE}")
    if saved := config.get("modules_to_save"):
        _refuse_whole_modules(folder / WEIGHTS_FILE, saved)
    config.require(peft_type="LORA", bias="none", **{name: False for name in _UNSUPPORTED if config.get(name)})
    if _ALTERS_THE_MODEL.match(str(config.get("init_lora_weights")).lower()):
        config.require(init_lora_weights=True)
    sizes = {
        f"model.layers.{index}.{name}": shape
        for index, layer in enumerate(model.layers)
        for name, shape in layer.projections(model.hidden_size).items()
    }
    targets: dict[str, LoraWeights] = {}
    for module, (down, down_shape), (up, up_shape) in _pairs(folder / WEIGHTS_FILE):
        parts = {name.removesuffix(".weight"): part for name, part in slices_of(f"{module}.weight", model).items()}
        if not parts.keys() <= sizes.keys():
            raise ConfigError(
                f"it adapts {module:.200}; supported: the projections in the model's layers, but not routers, routed "
                "experts or kv_b_proj. Merge it with PEFT's merge_and_unload, and serve the result as model.name"
            )
        if not parts:  # such as a vision tower's
            continue
        rank = down_shape[0]
        outputs = sum(sizes[name].outputs for name in parts)
        inputs = sizes[next(iter(parts))].inputs
        if (down_shape, up_shape) != ([rank, inputs], [outputs, rank]) or not rank:
            raise ConfigError(f"it is for another model: {module:.200} has {inputs} inputs and {outputs} outputs here")
        if rank > max_rank:
            raise ConfigError(f"it has rank {rank}; raise lora.max_lora_rank from {max_rank}")
        scale = _alpha(config, module) / (math.sqrt(rank) if config.flag("use_rslora") else rank)
        targets |= {
            name: LoraWeights(down, up, replace(part, is_transposed=False), scale) for name, part in parts.items()
        }
    if not targets:
        raise ConfigError("it adapts nothing of the model")
    return targets


def _refuse_whole_modules(file: Path, modules: object) -> None:
    """Refuses `modules_to_save`, unless nothing was saved: PEFT also lists modules that the model does not have."""
    if not all(map(_TENSOR.fullmatch, _tensors_in(file))):
        raise ConfigError(
            f"it replaces whole modules of the model (modules_to_save is {modules!s:.200}), which one adapter among "
            "others cannot do. Merge it with PEFT's merge_and_unload, and serve the result as model.name"
        )


def _tensors_in(file: Path) -> dict[str, tuple[str, list[int]]]:
    """Returns each tensor's type and shape."""
    try:
        with safe_open(file, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None


def _pairs(file: Path) -> Iterator[tuple[str, tuple[str, list[int]], tuple[str, list[int]]]]:
    """Yields each module, with the name and shape of its A and its B."""
    modules: dict[str, dict[str, tuple[str, list[int]]]] = {}
    for name, (kind, shape) in _tensors_in(file).items():
        if not (found := _TENSOR.fullmatch(name)) or len(shape) != 2 or kind not in ("F32", "F16", "BF16"):
            raise ConfigError(f"it has the tensor {name:.200}; supported: lora_A and lora_B of projections, as floats")
        modules.setdefault(found[1], {})[found[2]] = (name, shape)
    for module, halves in modules.items():
        if len(halves) < 2:
            raise ConfigError(f"it has only lora_{next(iter(halves))} for {module:.200}")
        yield module, halves["A"], halves["B"]


def _alpha(config: HfConfig, module: str) -> float:
    """Returns a module's alpha. The keys of `alpha_pattern` match the end of a module's name."""
    patterns = config.section("alpha_pattern")
    try:
        pattern = next((each for each in patterns.values if re.fullmatch(rf"(.*\.)?({each})", module)), None)
    except re.error as error:
        config.refuse(f"its alpha_pattern has a bad pattern: {error}")
    return config.number("lora_alpha", 8) if pattern is None else patterns.number(pattern)


def _locate(source: str, revision: str) -> Path:
    return hub.locate_one_of(ModelConfig(name=source, revision=revision), [WEIGHTS_FILE], CONFIG_FILE)


def _stamp(folder: Path) -> str:
    """Returns the files' sizes and times, which tell cheaply that they have not changed."""
    stats = ((folder / name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE) if (folder / name).is_file())
    return str([(each.st_size, each.st_mtime_ns) for each in stats])


@functools.lru_cache(1024)
def _digest(folder: Path, _stamp: str) -> str:
    """Returns the hash of the files. The stamp only keys the cache."""
    try:
        hashes = [checkpoint_files.file_hash(folder / name) for name in (CONFIG_FILE, WEIGHTS_FILE)]
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
