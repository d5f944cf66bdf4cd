"""Finds the modules that sentence-transformers chains in a checkpoint's modules.json, and reads their settings."""

from pathlib import Path
from typing import NamedTuple

from tune.engine.errors import ConfigError
from tune.engine.models.loading import checkpoint_files
from tune.engine.models.loading.checkpoint_files import MODULES
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import DenseActivation, DenseSpec

WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # of a Dense module, in order of preference
_KINDS_WITH_SETTINGS = ("Pooling", "Dense", "LogitScore")
_ACTIVATIONS: dict[str, DenseActivation] = {
    "Identity": "none",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}


class Module(NamedTuple):
    """One entry of modules.json."""

    kind: str  # the name of its class
    folder: Path


def modules_of(folder: Path) -> list[Module]:
    """Returns a checkpoint's modules in their order, or none if sentence-transformers did not save it."""
    if not (folder / MODULES).is_file():
        return []
    entries = checkpoint_files.read_any_json(folder / MODULES)
    if not isinstance(entries, list) or not entries or not all(isinstance(each, dict) for each in entries):
        raise ConfigError(f"cannot read {folder / MODULES}: expected a list of objects")
    return [
        Module(str(each.get("type")).rpartition(".")[2], folder / checkpoint_files.inside(folder, each.get("path", "")))
        for each in entries
    ]


def config_files(folder: Path) -> list[Path]:
    """Returns the files that should hold the modules' settings. They need not exist."""
    return [each.folder / "config.json" for each in modules_of(folder) if each.kind in _KINDS_WITH_SETTINGS]


def verdict_token_ids(folder: Path) -> list[int] | None:
    """Returns the tokens whose logits a LogitScore module reads: [yes], or [no, yes]."""
    module = next((each for each in modules_of(folder) if each.kind == "LogitScore"), None)
    if not module:
        return None
    config = HfConfig(checkpoint_files.read_json(module.folder / "config.json"), source="the model's LogitScore")
    config.require(module_input_name="causal_logits")
    yes = config.size("true_token_id", least=0)
    return [yes] if config.get("false_token_id") is None else [config.size("false_token_id", least=0), yes]


def dense_folders(folder: Path) -> list[Path]:
    return [each.folder for each in modules_of(folder) if each.kind == "Dense"]


def dense_weight_files(folder: Path) -> list[Path]:
    """Returns the file that should hold each Dense module's weights. It need not exist."""
    candidates = ([each / name for name in WEIGHT_NAMES] for each in dense_folders(folder))
    return [next(filter(Path.is_file, files), files[0]) for files in candidates]


def dense_layers(folder: Path, hidden_size: int) -> tuple[DenseSpec, ...]:
    layers: list[DenseSpec] = []
    for each in dense_folders(folder):
        config = HfConfig(checkpoint_files.read_json(each / "config.json"), source=f"the model's {each.name:.80}")
        layers.append(_dense_layer(config, layers[-1].outputs if layers else hidden_size))
    return tuple(layers)


def _dense_layer(config: HfConfig, inputs: int) -> DenseSpec:
    config.require(module_input_name="sentence_embedding", module_output_name="sentence_embedding", use_residual=False)
    if config.size("in_features") != inputs:
        config.refuse(f"its in_features must be {inputs}, which the module before it gives")
    class_path = str(config.get("activation_function", "torch.nn.Tanh"))
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or name not in _ACTIVATIONS:
        raise ConfigError(
            f"the Dense module's activation {class_path!r:.80} is not supported; supported: {', '.join(_ACTIVATIONS)}"
        )
    return DenseSpec(
        inputs=inputs,
        outputs=config.size("out_features"),
        bias=config.flag("bias", True),
        activation=_ACTIVATIONS[name],
    )
