"""Finds a model's files, in a folder or on the Hugging Face hub. Imports neither torch nor transformers."""

import contextlib
import hashlib
import queue
import re
import shlex
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tune.engine.config.schema import ModelConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.models import families
from tune.engine.models.loading import checkpoint_files, partial_downloads, pooling
from tune.engine.models.loading.checkpoint_files import (
    ADAPTER_CONFIG,
    MODULES,
    SMALL_FILES,
    has_tokenizer,
    read_json,
    weight_entries,
    weight_files,
)
from tune.engine.models.loading.download_bar import download_bar
from tune.engine.models.spec.model import ModelSpec

_PROBE_TIMEOUT_S = 6.0


class ModelUnavailable(EngineError):
    """The hub refused a model or could not be reached."""


class NoSuchFolder(ConfigError):
    """A model's name is a path, and no folder is there."""


def locate(model: ModelConfig, *, weights: bool = True) -> Path | None:
    """Returns the folder with the model's files, or None if its settings need no files.

    A complete copy in the hub's cache is used as it is, so that a restart never changes the weights.
    """
    if model.load_format == "dummy" and model.config is not None:
        return None
    weights = weights and model.load_format != "dummy"
    folder = _local(model) or _cached(model, weights) or _download(model, weights)
    read_config(model, folder)
    if not _local(model):
        _add_library_config(model, folder)
    if weights:
        _require_weights(model, folder)
    return folder.resolve()


def locate_one_of(model: ModelConfig, names: Sequence[str], config: str = "config.json") -> Path:
    """Finds an adapter or draft heads: returns the folder with a config and the first of `names` that exists."""

    def is_complete(folder: Path | None) -> bool:
        return folder is not None and (not names or any((folder / name).is_file() for name in names))

    folder = _local(model)
    if not folder:
        folder = _cached_config(model, config)
        if not is_complete(folder):
            commit = _pin(model, config)
            for name in names or [config]:
                folder = _fetch(model, commit, [config, name], is_large=bool(names))
                if is_complete(folder):
                    break
    if not folder or not is_complete(folder):
        raise ConfigError(f"{model.name} has none of {', '.join(names)}")
    return folder.resolve()


def read_config(model: ModelConfig, folder: Path | None) -> dict[str, Any]:
    """Returns config.json or its stand-in, and refuses a model that the engine cannot run."""
    if folder and not (folder / "config.json").is_file() and (folder / ADAPTER_CONFIG).is_file():
        raise _is_an_adapter(model, folder)
    config = dict(model.config or {}) if folder is None else checkpoint_files.read_config(folder)
    families.read(config, name=model.name)
    return config


def model_spec(model: ModelConfig, folder: Path | None) -> ModelSpec:
    """Returns the spec of the model in a folder, as `locate` gave it.

    A checkpoint that declares a pooling may lack the head that its class has, and be meant for shorter texts.
    """
    wanted_len = None if model.max_model_len == "auto" else model.max_model_len
    found = families.read(read_config(model, folder), wanted_len)
    if not (folder and (folder / MODULES).is_file()):
        return found
    context_len = min(found.context_len, wanted_len or pooling.declared_length(folder) or found.context_len)
    return replace(found, has_head=found.has_head and found.tied, context_len=context_len)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def commit_of(folder: Path) -> str | None:
    """Returns the commit of a folder in the hub's cache, or None for any other folder."""
    return folder.name if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name) else None


def is_a_path(name: str) -> bool:
    """Whether a name can only be a path. Any other may be a hub id."""
    return name.startswith((".", "/", "~")) or name.count("/") > 1


def tokenizer_file(model: ModelConfig) -> Path:
    """Returns the tokenizer.json of any model, also of one that the engine cannot run."""
    import huggingface_hub as hub

    file = Path(model.name).expanduser() / "tokenizer.json"
    if file.is_file():
        return file
    if file.parent.is_dir() or model.name.count("/") > 1:
        raise ConfigError(f"there is no {file}")
    try:
        cached = hub.try_to_load_from_cache(model.name, file.name, revision=model.revision)
        if not isinstance(cached, str):
            _probe(model)
            cached = hub.hf_hub_download(model.name, file.name, revision=model.revision)
    except (OSError, ValueError) as error:
        raise _unavailable(model, error) from error
    return Path(cached)


def _require_weights(model: ModelConfig, folder: Path) -> None:
    missing = [file.name for file in weight_files(folder) if not file.is_file()]
    if not missing:
        return
    if (folder / ADAPTER_CONFIG).is_file():
        raise _is_an_adapter(model, folder)
    if any((folder / name).is_file() for name in weight_entries(folder)):
        raise ConfigError(f"{model.name} lacks {', '.join(missing)}, which its index names; copy or download it again")
    message = f"{model.name} has no weights: none of {', '.join(weight_entries(folder))}"
    if variants := sorted(file.name for file in [*folder.glob("model.*.safetensors"), *folder.glob("*.index.*.json")]):
        message += (
            f'. To load {variants[0]}, rename it to one of those, or name it in config.json as "transformers_weights"'
        )
    raise ConfigError(message)


def _is_an_adapter(model: ModelConfig, folder: Path) -> ConfigError:
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "BASE_MODEL"
    return ConfigError(
        f"{model.name} is a LoRA adapter, and not a whole model. Serve its base model, and list it as an adapter: "
        f"tune up {shlex.quote(str(base)):.200} {shlex.quote(f'lora.adapters={{NAME: {model.name}}}')}"
    )


def _local(model: ModelConfig) -> Path | None:
    if (folder := Path(model.name).expanduser()).is_dir():
        return folder
    if is_a_path(model.name):
        raise NoSuchFolder(f"model.name: there is no folder {model.name}")
    return None


def _cached_config(model: ModelConfig, name: str = "config.json") -> Path | None:
    """Returns the folder in the hub's cache that has the model's config, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model.name, name, revision=model.revision)
    except ValueError as error:
        raise ConfigError(f"model.name: {model.name!r} is neither a folder nor a hub id") from error
    partial_downloads.remove_abandoned(model.name)
    return Path(config).parent if isinstance(config, str) else None


def _cached(model: ModelConfig, weights: bool) -> Path | None:
    """Returns the model's folder in the hub's cache, if that has all that the engine needs."""
    folder = _cached_config(model)
    if not folder or not has_tokenizer(folder):
        return None
    if weights and not all(file.is_file() for file in weight_files(folder)):
        return None
    if _is_for_embedding(model, folder) and not _knows_its_pooling(model, folder):
        return None
    if model.trust_remote_code and not _has_its_code(folder):
        return None
    return folder


def _is_for_embedding(model: ModelConfig, folder: Path) -> bool:
    return families.is_bare(read_config(model, folder)) or not model_spec(model, folder).has_head


def _knows_its_pooling(model: ModelConfig, folder: Path) -> bool:
    """Whether the cache has the pooling files, or notes that the hub has none. transformers never fetches them."""
    from huggingface_hub import try_to_load_from_cache

    if (folder / MODULES).is_file():
        return any(folder.glob("*/config.json"))
    return try_to_load_from_cache(model.name, MODULES, revision=model.revision) is not None


def _add_library_config(model: ModelConfig, folder: Path) -> None:
    """Fetches sentence-transformers' config, with the default prompt, if a cached copy lacks it and the hub answers."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = pooling.LIBRARY_CONFIG
    commit = commit_of(folder)
    if (folder / MODULES).is_file() and try_to_load_from_cache(model.name, name, revision=commit) is None:
        with contextlib.suppress(Exception), download_bar() as silent:
            _probe(model)
            hf_hub_download(model.name, name, revision=commit, tqdm_class=silent)


def _has_its_code(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return any(folder.glob("*.py")) or not (config.is_file() and read_json(config).get("auto_map"))


def _download(model: ModelConfig, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        commit = _pin(model)
    except ModelUnavailable as error:
        if _status_of(error.__cause__) == 404:
            with contextlib.suppress(ModelUnavailable):
                raise _is_an_adapter(model, locate_one_of(model, (), ADAPTER_CONFIG)) from None
        raise
    code = ["*.py"] if model.trust_remote_code else []
    folder = _fetch(model, commit, [*SMALL_FILES, *code])
    if _is_for_embedding(model, folder):  # which also refuses it before gigabytes are fetched in vain
        with contextlib.suppress(Exception):  # only so that the cache notes its absence
            hf_hub_download(model.name, MODULES, revision=commit)
    if weights:
        _download_weights(model, commit, folder)
    return folder


def _download_weights(model: ModelConfig, commit: str, folder: Path) -> None:
    """Fetches the first kind of weights that the repository has: one file, or an index and its shards."""
    for entry in weight_entries(folder):
        is_index = entry.endswith(".index.json")
        if (_fetch(model, commit, [entry], is_large=not is_index) / entry).is_file():
            if is_index:
                shards = [file.relative_to(folder).as_posix() for file in weight_files(folder)]
                _fetch(model, commit, shards, is_large=True)
            break


def _pin(model: ModelConfig, config: str = "config.json") -> str:
    """Returns the revision's commit. All files are fetched from that one, even if the branch moves meanwhile."""
    from huggingface_hub import hf_hub_download

    _probe(model, config)
    try:
        with download_bar() as silent:
            return Path(hf_hub_download(model.name, config, revision=model.revision, tqdm_class=silent)).parent.name
    except Exception as error:
        raise _unavailable(model, error) from error


def _fetch(model: ModelConfig, commit: str, patterns: list[str], is_large: bool = False) -> Path:
    import huggingface_hub as hub

    try:
        with download_bar(f"Downloading {model.name}" if is_large else None) as bar:
            return Path(hub.snapshot_download(model.name, revision=commit, allow_patterns=patterns, tqdm_class=bar))
    except Exception as error:
        raise _unavailable(model, error) from error


def _probe(model: ModelConfig, name: str = "config.json") -> None:
    """Asks the hub for one file. It fails within seconds, where the client would retry or a DNS lookup hang."""
    import huggingface_hub as hub

    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            url = hub.hf_hub_url(model.name, name, revision=model.revision)
            hub.get_hf_file_metadata(url, timeout=_PROBE_TIMEOUT_S)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        error = outcome.get(timeout=_PROBE_TIMEOUT_S)
    except queue.Empty:
        error = TimeoutError(f"no answer in {_PROBE_TIMEOUT_S:.0f} s")
    if error is not None:
        raise _unavailable(model, error) from error


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _unavailable(model: ModelConfig, error: Exception) -> ModelUnavailable:
    status = _status_of(error)
    if status in (401, 403):
        cause = f"the hub refused access (HTTP {status}), so it is gated, private or misspelt"
    elif status == 404:
        cause = f"the hub has no such model at revision {shlex.quote(model.revision)} (HTTP 404)"
    else:
        cause = f"the hub could not be reached ({str(error).partition(chr(10))[0] or type(error).__name__})"
    return ModelUnavailable(
        f"cannot download {model.name}: {cause}.\n"
        f"To get access to a gated model, request it at https://huggingface.co/{model.name}, "
        "then run `hf auth login` or set HF_TOKEN."
    )
