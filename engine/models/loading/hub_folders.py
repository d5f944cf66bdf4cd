"""Finds a repository's folder in the hub's cache, and downloads those of its files that the engine reads."""

import contextlib
import glob
from collections.abc import Sequence
from pathlib import Path

from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models import families
from tune.engine.models.download import cache, client, partial_downloads
from tune.engine.models.download.client import ModelUnavailable
from tune.engine.models.download.progress_bar import download_bar
from tune.engine.models.loading import embedding_files, hub_gguf, module_files
from tune.engine.models.loading.checkpoint_files import (
    ADAPTER_CONFIG,
    MODULES,
    SMALL_FILES,
    has_tokenizer,
    read_json_if_there,
    weight_entries,
    weight_files,
)
from tune.engine.models.loading.folder_checkpoint import FolderCheckpoint, is_an_adapter


def locate(model: ModelConfig, weights: bool) -> Path:
    folder = _cached(model, weights) or _download(model, weights)
    _add_library_config(model, folder)
    return folder


def locate_one_of(model: ModelConfig, names: Sequence[str], config: str) -> Path | None:
    """Returns the folder with a config and the first of `names` that the repository has, if it has any."""
    folder = _cached_config(model, config)
    if folder and has_one_of(folder, names):
        return folder
    commit = client.pin(model, config)
    for name in names or [config]:
        folder = client.fetch(model, commit, [config, name], is_large=bool(names))
        if has_one_of(folder, names):
            return folder
    return None


def has_one_of(folder: Path, names: Sequence[str]) -> bool:
    return not names or any((folder / name).is_file() for name in names)


def tokenizer_file(model: ModelConfig) -> Path:
    """Returns a repository's tokenizer.json, and fetches no other file."""
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(model.name, "tokenizer.json", revision=model.revision)
        if not isinstance(cached, str):
            client.probe(model)
            cached = hub.hf_hub_download(model.name, "tokenizer.json", revision=model.revision)
    except (OSError, ValueError) as error:
        raise client.unavailable(model, error) from error
    return Path(cached)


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
    if weights and not all(map(Path.is_file, [*weight_files(folder), *module_files.dense_weight_files(folder)])):
        return None
    if not all(map(Path.is_file, module_files.config_files(folder))):
        return None
    if model.trust_remote_code and not _has_its_code(folder):
        return None
    if _is_for_embedding(model, folder) and not _knows_its_modules(model):
        return None
    return folder


def _is_for_embedding(model: ModelConfig, folder: Path) -> bool:
    checkpoint = FolderCheckpoint(folder)
    config = checkpoint.config_for(model)
    return (folder / MODULES).is_file() or families.is_bare(config) or not checkpoint.spec(model).has_head


def _knows_its_modules(model: ModelConfig) -> bool:
    """Whether the cache has modules.json, or notes that the hub has none. transformers never fetches it."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(model.name, MODULES, revision=model.revision) is not None


def _add_library_config(model: ModelConfig, folder: Path) -> None:
    """Fetches sentence-transformers' config, with the default prompt, if a cached copy lacks it and the hub answers."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = embedding_files.LIBRARY_CONFIG
    commit = cache.commit_of(folder)
    if (folder / MODULES).is_file() and try_to_load_from_cache(model.name, name, revision=commit) is None:
        with contextlib.suppress(Exception), download_bar() as silent:
            client.probe(model)
            hf_hub_download(model.name, name, revision=commit, tqdm_class=silent)


def _has_its_code(folder: Path) -> bool:
    configs = (read_json_if_there(folder / name) for name in ("tokenizer_config.json", "config.json"))
    return any(folder.glob("*.py")) or not any(config.get("auto_map") for config in configs)


def _download(model: ModelConfig, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        commit = client.pin(model)
    except ModelUnavailable as error:
        if client.status_of(error.__cause__) == 404:
            _refuse_other_contents(model)
        raise
    code = ["*.py"] if model.trust_remote_code else []
    folder = client.fetch(model, commit, [*SMALL_FILES, *code])
    if not has_tokenizer(folder):  # many repositories of GGUFs have a config.json too
        hub_gguf.refuse_if_only_ggufs(model)
    if _is_for_embedding(model, folder):  # which also refuses it before gigabytes are fetched in vain
        with contextlib.suppress(Exception):  # only so that the cache notes its absence
            hf_hub_download(model.name, MODULES, revision=commit)
    if weights:
        _download_weights(model, commit, folder)
        _download_dense_weights(model, commit, folder)
    return folder


def _refuse_other_contents(model: ModelConfig) -> None:
    """Raises if a repository without a config.json holds something else that can be served."""
    with contextlib.suppress(ModelUnavailable):
        if folder := locate_one_of(model, (), ADAPTER_CONFIG):
            raise is_an_adapter(model.name, folder) from None
    hub_gguf.refuse_if_only_ggufs(model)


def _download_dense_weights(model: ModelConfig, commit: str, folder: Path) -> None:
    for module in module_files.dense_folders(folder):
        for file in (module / name for name in module_files.WEIGHT_NAMES):
            client.fetch(model, commit, [glob.escape(file.relative_to(folder).as_posix())])
            if file.is_file():
                break


def _download_weights(model: ModelConfig, commit: str, folder: Path) -> None:
    """Fetches the first kind of weights that the repository has: one file, or an index and its shards."""
    for entry in weight_entries(folder):
        is_index = entry.endswith(".index.json")
        if (client.fetch(model, commit, [entry], is_large=not is_index) / entry).is_file():
            if is_index:
                shards = [file.relative_to(folder).as_posix() for file in weight_files(folder)]
                client.fetch(model, commit, shards, is_large=True)
            return
    hub_gguf.refuse_if_only_ggufs(model)
