"""Finds the GGUF that OWNER/REPO:TYPE means, in the hub's cache or on the hub, and downloads only that."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tune.engine.config.knobs import format_bytes
from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models.download import cache, client, partial_downloads
from tune.engine.models.download.client import Listing
from tune.engine.models.gguf import file_names

_REFERENCE = re.compile(r"(\w[\w.-]*/[\w.-]+):(.*)")
_MOST_LISTED = 60


def is_reference(name: str) -> bool:
    """Whether a name is OWNER/REPO:TYPE. In place of a type it may have a file's name."""
    return _REFERENCE.fullmatch(name) is not None


def locate(model: ModelConfig, weights: bool) -> Path:
    """Returns the place of the first part in the hub's cache. Without `weights`, only the headers are fetched."""
    from tune.engine.models.gguf import header_copies

    name, _, wanted = model.name.partition(":")
    repository = model.model_copy(update={"name": name})
    partial_downloads.remove_abandoned(name)
    if commit := cache.known_commit(name, model.revision):
        # Fetching another type may have moved the branch on. A file that was downloaded before that still serves.
        for each in (commit, *cache.earlier_commits(name, model.revision)):
            snapshot = cache.snapshot_at(name, each)
            if cached := _complete_in([snapshot], wanted):
                return snapshot / cached
        snapshot = cache.snapshot_at(name, commit)
        if not weights and (cached := _complete_in([snapshot, header_copies.folder_for(snapshot)], wanted)):
            return snapshot / cached

    listing = client.listing(repository)
    parts = _choose(name, wanted, listing)
    snapshot = cache.snapshot_at(name, listing.commit)
    if weights:
        client.fetch_weights(repository, listing.commit, parts)
    else:
        for part in parts:
            read = functools.partial(client.fetch_range, repository, listing.commit, part)
            header_copies.save(snapshot / part, listing.sizes[part], read, f"{name}:{part}")
    cache.note_commit(name, model.revision, listing.commit)
    return snapshot / parts[0]


def refuse_if_only_ggufs(model: ModelConfig) -> None:
    """Raises, with the types to choose from, if a repository that was named without one has no other weights."""
    try:
        listing = client.listing(model)
    except client.ModelUnavailable:
        return
    has_other_weights = any(name.endswith((".safetensors", ".bin")) for name in listing.sizes)
    if file_names.models_among(listing.sizes) and not has_other_weights:
        raise ConfigError(f"{model.name} holds GGUF files, so name a type. {_choices(model.name, listing)}")


def _matching(names: Iterable[str], wanted: str) -> list[str]:
    """Returns the first part of each model that has the `wanted` type or file name."""
    models = file_names.models_among(names)
    if not file_names.has_suffix(wanted):
        return [name for name in models if file_names.type_of(name) == wanted.upper()]
    wanted = file_names.first_part(wanted).lower()
    by_path = [name for name in models if name.lower() == wanted]
    return by_path or [name for name in models if Path(name).name.lower() == wanted]


def _complete_in(folders: list[Path], wanted: str) -> str | None:
    """Returns the first part of the one model that matches, if each of its parts is in some folder."""
    names = {
        file.relative_to(folder).as_posix() for folder in folders for file in folder.rglob("*") if os.path.isfile(file)
    }
    found = _matching(names, wanted)
    return found[0] if len(found) == 1 and names.issuperset(file_names.parts_of(found[0])) else None


def _choose(repository: str, wanted: str, listing: Listing) -> list[str]:
    """Returns the parts of the one model that matches."""
    if not file_names.models_among(listing.sizes):
        raise ConfigError(f"{repository} has no GGUF files; to serve its own weights, leave out :{wanted:.80}")
    found = _matching(listing.sizes, wanted)
    # Some repositories have a model both whole and split.
    if len({file_names.stem_of(name) for name in found}) != 1:
        how_many = "several files that are" if found else "no"
        raise ConfigError(f"{repository} has {how_many} {wanted!r:.80}. {_choices(repository, listing)}")
    parts = min(map(file_names.parts_of, found), key=len)
    if missing := [part for part in parts if part not in listing.sizes]:
        raise ConfigError(f"{repository} lacks {missing[0]!r:.200}, so that split GGUF is incomplete; use another type")
    return parts


def _choices(repository: str, listing: Listing) -> str:
    """Lists the models, smallest first: by type where that is enough, and else by file name."""
    models = file_names.models_among(listing.sizes)
    sizes = Counter[str]()
    for name, size_bytes in listing.sizes.items():
        sizes[file_names.first_part(name)] += size_bytes
    types = Counter(map(file_names.type_of, models))
    labels = {}
    for name in sorted(models, key=lambda name: sizes[name])[:_MOST_LISTED]:
        kind = file_names.type_of(name)
        labels[kind if kind and types[kind] == 1 else repr(name)[1:-1][:200]] = sizes[name]
    listed = ", ".join(f"{label} ({format_bytes(size_bytes)})" for label, size_bytes in labels.items())
    return f"It has {listed}. For example: {repository}:{'Q4_K_M' if 'Q4_K_M' in labels else next(iter(labels))}"
