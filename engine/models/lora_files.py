"""Finds a PEFT adapter, and checks that it fits the model. It imports no torch."""

import functools
import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tune.engine.config import EngineConfig, ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models import hub
from tune.engine.models.architecture import Architecture
from tune.engine.models.naming import Part, parts_of
from tune.engine.models.settings import Settings
from tune.engine.protocol import Adapter

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# They change what an adapter computes, or what it is added to.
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
_ALTERS_THE_MODEL = re.compile("pissa|olora|corda|loftq|lora_ga|astra")


@dataclass(frozen=True)
class Target:
    """How an adapter changes one projection: by scale × up × down."""

    down: str  # the names of its tensors
    up: str
    part: Part  # of up
    scale: float


def resolve_all(config: EngineConfig, folder: Path | None) -> dict[str, Adapter]:
    """Returns the recipe's adapters by name, after downloading and checking them. `folder` is the model's."""
    found = {}
    for name, source in config.lora.adapters.items():
        try:
            found[name] = resolve(source, hub.architecture(config.model, folder), config.lora.max_lora_rank)
        except (ConfigError, hub.ModelUnavailable) as error:
            raise type(error)(f"lora.adapters.{name}: {str(error).removeprefix('model.name: ')}") from None
    return found


def resolve(source: str, model: Architecture, max_rank: int) -> Adapter:
    folder = _locate(source, "main")
    targets_of(folder, model, max_rank)
    commit, stamp = hub.commit_of(folder), _stamp(folder)
    return Adapter(source if commit else str(folder), commit or "main", stamp, _digest(folder, stamp))


def folder_of(adapter: Adapter) -> Path:
    """For a worker, which may be on another machine, or come after the files have changed."""
    folder = _locate(adapter.source, adapter.revision)
    if (stamp := _stamp(folder)) != adapter.stamp and _digest(folder, stamp) != adapter.digest:
        raise ConfigError("its files have changed; `tune up` takes the new ones")
    return folder


def targets_of(folder: Path, model: Architecture, max_rank: int) -> dict[str, Target]:
    """By the projection's name in a Llama."""
    config = Settings(hub.read_json(folder / CONFIG_FILE), source=f"its {CONFIG_FILE}")
    config.require(peft_type="LORA", bias="none", **{name: False for name in _UNSUPPORTED if config.get(name)})
    if _ALTERS_THE_MODEL.match(str(config.get("init_lora_weights")).lower()):
        config.require(init_lora_weights=True)
    sizes = {
        f"model.layers.{i}.{name}": size for i in range(model.layers) for name, size in model.projections(i).items()
    }
    targets: dict[str, Target] = {}
    for module, (down, down_shape), (up, up_shape) in _pairs(folder / WEIGHTS_FILE):
        parts = {name.removesuffix(".weight"): part for name, part in parts_of(f"{module}.weight", model).items()}
        if not parts.keys() <= sizes.keys():
            raise ConfigError(f"it adapts {module:.200}; supported: the model's attention and plain MLP projections")
        if not parts:  # such as a vision tower's
            continue
        rank, outputs, inputs = down_shape[0], sum(sizes[name][0] for name in parts), sizes[next(iter(parts))][1]
        if (down_shape, up_shape) != ([rank, inputs], [outputs, rank]) or not rank:
            raise ConfigError(f"it is for another model: {module:.200} has {inputs} inputs and {outputs} outputs here")
        if rank > max_rank:
            raise ConfigError(f"it has rank {rank}; raise lora.max_lora_rank from {max_rank}")
        scale = _alpha(config, module) / (math.sqrt(rank) if config.flag("use_rslora") else rank)
        targets |= {name: Target(down, up, part._replace(is_transposed=False), scale) for name, part in parts.items()}
    if not targets:
        raise ConfigError("it adapts nothing of the model")
    return targets


def _pairs(file: Path) -> Iterator[tuple[str, tuple[str, list[int]], tuple[str, list[int]]]]:
    """Yields each module, with the name and shape of its A and its B."""
    try:
        with safe_open(file, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            tensors = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None
    modules: dict[str, dict[str, tuple[str, list[int]]]] = {}
    for name, (kind, shape) in tensors.items():
        if not (found := _TENSOR.fullmatch(name)) or len(shape) != 2 or kind not in ("F32", "F16", "BF16"):
            raise ConfigError(f"it has the tensor {name:.200}; supported: lora_A and lora_B of projections, as floats")
        modules.setdefault(found[1], {})[found[2]] = (name, shape)
    for module, halves in modules.items():
        if len(halves) < 2:
            raise ConfigError(f"it has only lora_{next(iter(halves))} for {module:.200}")
        yield module, halves["A"], halves["B"]


def _alpha(config: Settings, module: str) -> float:
    """A pattern matches the end of a module's name."""
    patterns = config.section("alpha_pattern")
    try:
        pattern = next((each for each in patterns.values if re.fullmatch(rf"(.*\.)?({each})", module)), None)
    except re.error as error:
        config.refuse(f"its alpha_pattern has a bad pattern: {error}")
    return config.number("lora_alpha", 8) if pattern is None else patterns.number(pattern)


def _locate(source: str, revision: str) -> Path:
    return hub.locate_one_of(ModelConfig(name=source, revision=revision), [WEIGHTS_FILE], CONFIG_FILE)


def _stamp(folder: Path) -> str:
    stats = ((folder / name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE) if (folder / name).is_file())
    return str([(each.st_size, each.st_mtime_ns) for each in stats])


@functools.lru_cache(1024)
def _digest(folder: Path, _stamp: str) -> str:
    try:
        hashes = [hub.file_hash(folder / name) for name in (CONFIG_FILE, WEIGHTS_FILE)]
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
