"""A revision of a deployment: a recipe, with the environment and the files that it had when `tune up` was typed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from tune.engine.errors import ConfigError
from tune.engine.models.drafts.files import weight_files
from tune.engine.models.loading import checkpoints, hub
from tune.engine.models.lora import lora_files
from tune.engine.runtime.children import API_KEY_VARIABLE, ProcessEnvironment
from tune.tuner.deploy.registry.control import DesiredState
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe

_KNOBS_OF_ONE_FILE = ("model.chat_template", "server.ssl_certfile", "server.ssl_keyfile")


def capture_desired_state(recipe: Recipe, model_folder: Path | None) -> DesiredState:
    """Records this process's environment and working directory, and the present state of the recipe's files."""
    stamps = _file_stamps(recipe, model_folder, Path.cwd())
    adapters = {} if recipe.external else lora_files.resolve_all(recipe, model_folder)
    stamps["lora.adapters"] = str([(name, each.source, each.digest) for name, each in sorted(adapters.items())])
    if not _is_utf8(os.environ.get(API_KEY_VARIABLE, "")):
        raise ConfigError(f"{API_KEY_VARIABLE} is not UTF-8 text")
    environment = {name: value for name, value in os.environ.items() if _is_utf8(name + value)}  # JSON holds no other
    return DesiredState(
        recipe_yaml=files.dump(recipe),
        environment=environment | recipe.variables,
        cwd=os.getcwd(),
        model_folder=str(model_folder) if model_folder else None,
        file_stamps=stamps,
        adapters=adapters,
    )


@dataclass(frozen=True)
class Revision:
    """A desired state with its recipe parsed. A supervisor starts processes from one, and an update brings the next."""

    desired: DesiredState
    recipe: Recipe
    adapter_slots: int  # that its engines were started with; they stay when adapters are removed in place

    @classmethod
    def of(cls, desired: DesiredState, previous: "Revision | None" = None) -> Self:
        """Parses the recipe. An update from a shell without the API key keeps the `previous` key."""
        if previous and previous.api_key:
            desired = replace(desired, environment={API_KEY_VARIABLE: previous.api_key} | desired.environment)
        recipe = files.parse(desired.recipe_yaml, "the recipe", desired.environment)
        return cls(desired, recipe, recipe.lora.slots)

    @property
    def api_key(self) -> str | None:
        return self.desired.environment.get(API_KEY_VARIABLE) or None

    @property
    def process_env(self) -> ProcessEnvironment:
        return ProcessEnvironment(self.desired.environment, self.desired.cwd)

    def updated_in_place(self, new: "Revision") -> "Revision":
        """Takes the recipe, adapters and API key of `new`. A restart still gets this one's environment and files."""
        desired = replace(
            self.desired,
            recipe_yaml=new.desired.recipe_yaml,
            environment=self.desired.environment | new.recipe.variables | {API_KEY_VARIABLE: new.api_key or ""},
            file_stamps=self.desired.file_stamps | {"lora.adapters": new.desired.file_stamps.get("lora.adapters", "")},
            adapters=new.desired.adapters,
        )
        return Revision(desired, new.recipe, self.adapter_slots)

    def scaled(self, sizes: Mapping[str, object], cache_bytes: int | None) -> DesiredState:
        """Returns its desired state with other pool sizes, which are given by knob."""
        return replace(self.desired, recipe_yaml=files.dump(self.recipe.changed(sizes)), cache_bytes=cache_bytes)

    def require_same_files(self, *knobs: str) -> None:
        """Raises if these knobs' files have changed. A restarted process must load what the others still have."""
        desired = self.desired
        model_folder = Path(desired.model_folder) if desired.model_folder else None
        stamps = _file_stamps(self.recipe, model_folder, Path(desired.cwd))
        for knob in knobs:
            if stamps.get(knob) != desired.file_stamps.get(knob):
                which = f"in {desired.model_folder}" if knob == "model.name" else f"of {knob}"
                raise ConfigError(f"the files {which} have changed; `tune up` loads them")


def _file_stamps(recipe: Recipe, model_folder: Path | None, cwd: Path) -> dict[str, str]:
    """Returns, for each knob that names files, a text that changes when they do."""
    stamps = {}
    for knob in _KNOBS_OF_ONE_FILE:
        value = recipe.get(knob)
        if value and "{" not in value:  # a chat template may be given inline
            stamps[knob] = _stamp([cwd / Path(value).expanduser()])
    if recipe.speculative.has_model:
        draft = cwd / Path(recipe.speculative.model or "").expanduser()
        if draft.is_dir():
            stamps["speculative.model"] = _stamp([draft / "config.json", *weight_files(draft)])
        elif draft.is_file():
            stamps["speculative.model"] = _stamp(weight_files(hub.first_part_of(draft)))
    if not model_folder:
        stamps["model.name"] = _stamp([cwd / recipe.model.name])
    elif checkpoints.at(model_folder).hub_version:  # its path has the commit, and its weights may not be there yet
        stamps["model.name"] = str(model_folder)
    else:
        stamps["model.name"] = _stamp(checkpoints.at(model_folder).all_files())
    return stamps


def _stamp(paths: list[Path]) -> str:
    existing = (path for path in paths if os.path.isfile(path))
    return ascii([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in existing])


def _is_utf8(text: str) -> bool:
    return text == text.encode(errors="replace").decode()
