"""What a deployment should be, and what it takes to get there from what it is."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from tune.engine.config.schema import CEILINGS, SIZES, SchedulerConfig
from tune.engine.errors import ConfigError
from tune.engine.models.drafts.files import weight_files
from tune.engine.models.loading import checkpoint_files, hub
from tune.engine.models.lora import lora_files
from tune.engine.runtime.children import API_KEY_VARIABLE, Surroundings
from tune.engine.runtime.nodes import nodes_of_a_replica, places
from tune.engine.runtime.placement import shares_out_cores
from tune.tuner.deploy.registry.control import Change, Wanted
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe, declared_knobs

_UNUSED = ("version", "workload", "slo", "search", "certificate")  # by the processes that a restart would replace


def wanted_here(recipe: Recipe, folder: Path | None) -> Wanted:
    stamps = _file_stamps(recipe, folder, Path.cwd())
    adapters = {} if recipe.external else lora_files.resolve_all(recipe, folder)
    stamps["lora.adapters"] = str([(name, each.source, each.digest) for name, each in sorted(adapters.items())])
    environment = {name: value for name, value in os.environ.items() if _is_text(name + value)} | recipe.variables
    if not _is_text(os.environ.get(API_KEY_VARIABLE, "")):
        raise ConfigError(f"{API_KEY_VARIABLE} is not UTF-8 text")
    return Wanted(
        files.dump(recipe), environment, os.getcwd(), str(folder) if folder else None, stamps, adapters=adapters
    )


def _file_stamps(recipe: Recipe, folder: Path | None, cwd: Path) -> dict[str, str]:
    """Returns, by knob, what changes with the files that it names."""
    named = {name: recipe.get(name) for name in ("model.chat_template", "server.ssl_certfile", "server.ssl_keyfile")}
    paths = {name: [cwd / Path(text).expanduser()] for name, text in named.items() if text and "{" not in text}
    if recipe.speculative.has_model and (draft := cwd / Path(recipe.speculative.model or "").expanduser()).is_dir():
        paths["speculative.model"] = [draft / "config.json", *weight_files(draft)]
    paths["model.name"] = checkpoint_files.model_files(folder) if folder else [cwd / recipe.model.name]
    stamps = {name: _stamp(each) for name, each in paths.items()}
    if folder and hub.commit_of(folder):  # its weights may not be there yet
        stamps["model.name"] = str(folder)
    return stamps


def _is_text(text: str) -> bool:
    return text == text.encode(errors="replace").decode()


def _stamp(paths: list[Path]) -> str:
    found = (path for path in paths if os.path.isfile(path))
    return ascii([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in found])


@dataclass(frozen=True)
class Spec:
    """A Wanted, with its recipe read."""

    wanted: Wanted
    recipe: Recipe
    adapter_slots: int  # they stay when the last adapter is removed

    @classmethod
    def of(cls, wanted: Wanted, before: "Spec | None" = None) -> Self:
        """An update from a shell without the API key keeps the key."""
        if before and before.api_key:
            wanted = replace(wanted, environment={API_KEY_VARIABLE: before.api_key} | wanted.environment)
        return cls(
            wanted, recipe := files.parse(wanted.recipe_yaml, "the recipe", wanted.environment), recipe.lora.slots
        )

    def adjusted(self, new: "Spec") -> "Spec":
        """A change in place leaves the surroundings in which processes are restarted."""
        environment = self.wanted.environment | new.recipe.variables | {API_KEY_VARIABLE: new.api_key or ""}
        stamps = self.wanted.file_stamps | {"lora.adapters": new.wanted.file_stamps.get("lora.adapters", "")}
        live = {"recipe_yaml": new.wanted.recipe_yaml, "adapters": new.wanted.adapters, "file_stamps": stamps}
        return Spec(replace(self.wanted, environment=environment, **live), new.recipe, self.adapter_slots)

    def scaled(self, sizes: Mapping[str, object], cache_bytes: int | None) -> Wanted:
        recipe_yaml = files.dump(self.recipe.changed(sizes))
        return replace(self.wanted, recipe_yaml=recipe_yaml, cache_bytes=cache_bytes)

    def require_same_files(self, *knobs: str) -> None:
        """A restart must load what the `tune up` did, and what the other processes still have."""
        wanted = self.wanted
        now = _file_stamps(self.recipe, Path(wanted.model_folder) if wanted.model_folder else None, Path(wanted.cwd))
        for knob in knobs:
            if now.get(knob) != wanted.file_stamps.get(knob):
                which = f"in {wanted.model_folder}" if knob == "model.name" else f"of {knob}"
                raise ConfigError(f"the files {which} have changed; `tune up` loads them")

    @property
    def api_key(self) -> str | None:
        return self.wanted.environment.get(API_KEY_VARIABLE) or None

    @property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.wanted.environment, self.wanted.cwd)


def compare(old: Spec, new: Spec, ceilings: SchedulerConfig, port: int, is_on_gpu: bool = False) -> Change:
    """`ceilings` are what the running engine was started with, and `port` is where it listens."""
    shown = [_flat(each.recipe, as_written=True) for each in (old, new)]
    differences = _differences(old, new, ceilings)
    lines = [
        f"{name}: its files have changed" if each.is_in_files else _line(name, shown[0][name], shown[1][name])
        for name, each in differences.items()
    ]
    is_live = all(each.is_live for each in differences.values())
    if old.api_key != new.api_key:
        lines.append(f"{API_KEY_VARIABLE}: {'changed' if new.api_key else 'removed'}")
        is_live &= not new.recipe.external  # which got it in its environment
    if moved := [name for name in differences if name.startswith("cluster.")]:
        raise ConfigError(f"{', '.join(moved)} cannot change while {old.recipe.name} runs; take it down first")
    if is_live:
        return Change("live" if lines else "none", lines)
    if _contend_for_port(old.recipe, new.recipe, port):
        return Change("recreate", lines)
    # A decode replica must serve meanwhile: another, or one that stays as it is.
    has_several = old.recipe.pools[0].min > 1 or new.recipe.pools[0].max > 1
    goes_on = has_several or keeps_replica(old, new, ceilings, 0, is_on_gpu)
    return Change("roll" if goes_on and _can_roll(old.recipe, new.recipe) else "replace", lines)


def keeps_api_servers(old: Spec, new: Spec) -> bool:
    changed = _differences(old, new, old.recipe.scheduler)
    return not any(name.startswith(("model.", "server.")) for name in changed)


def keeps_replica(old: Spec, new: Spec, ceilings: SchedulerConfig, slot: int, is_on_gpu: bool) -> bool:
    differences = _differences(old, new, ceilings)
    if not all(each.is_live for name, each in differences.items() if name not in SIZES):
        return False
    if len({_kind_of(each.recipe, slot) for each in (old, new)}) > 1:
        return False
    if is_on_gpu or new.recipe.cluster.launcher == "ray" or not shares_out_cores(new.recipe):
        return True
    before, after = (places(each.recipe.slots, each.recipe.cluster.nodes)[slot] for each in (old, new))
    return before == after


def _kind_of(recipe: Recipe, slot: int) -> object:
    """What the sizes of the pools decide about a replica."""
    tensor = recipe.slots[slot].tensor if slot < len(recipe.slots) else None
    return tensor, recipe.connector, frozenset(pool.tensor for pool in recipe.pools)


class _Difference(NamedTuple):
    is_live: bool
    is_in_files: bool = False


def _differences(old: Spec, new: Spec, ceilings: SchedulerConfig) -> dict[str, _Difference]:
    found, is_same_kind = {}, bool(old.recipe.external) == bool(new.recipe.external)
    values = [_flat(each.recipe, as_written=False) for each in (old, new)]
    for name, field in declared_knobs().items():
        section, _, knob = name.partition(".")
        fits = name not in CEILINGS or values[1][name] <= getattr(ceilings, knob)
        fits &= section != "lora" or new.adapter_slots <= old.adapter_slots
        is_live = section in _UNUSED or (field.json_schema_extra["live"] and fits)
        if values[0][name] != values[1][name]:
            found[name] = _Difference(is_live)
        elif old.wanted.file_stamps.get(name) != new.wanted.file_stamps.get(name) and is_same_kind:
            found[name] = _Difference(is_live, True)
    return found


def _can_roll(old: Recipe, new: Recipe) -> bool:
    """Each new replica must get just the devices of an old one."""

    def shape(recipe: Recipe) -> object:
        return recipe.parallel.pipeline, nodes_of_a_replica(recipe.slots, recipe.cluster.nodes)

    old_ids, new_ids = (range(1024) if each.device.ids == "auto" else each.device.ids for each in (old, new))
    keeps_gpus = all(before == after for before, after in zip(old_ids, new_ids, strict=False))
    keeps_sizes = all(before.tensor == after.tensor for before, after in zip(old.slots, new.slots, strict=False))
    is_one_unit = any(each.external or each.parallel.in_lockstep > 1 for each in (old, new))
    return keeps_sizes and keeps_gpus and shape(old) == shape(new) and not is_one_unit


def can_share_listener(old: Recipe, new: Recipe, port: int) -> bool:
    same_port = new.server.port in (port, old.server.port)
    return same_port and old.server.host == new.server.host and not (old.external or new.external)


def _contend_for_port(old: Recipe, new: Recipe, port: int) -> bool:
    return new.server.port == port and not can_share_listener(old, new, port)


def _flat(recipe: Recipe, as_written: bool) -> dict[str, Any]:
    data = recipe.as_written(everything=True) if as_written else recipe.model_dump(mode="json")
    return {name: functools.reduce(dict.__getitem__, name.split("."), data) for name in declared_knobs()}


def _line(name: str, old: object, new: object) -> str:
    texts = [
        "none" if each is None else str(each).lower() if isinstance(each, bool) else str(each) for each in (old, new)
    ]
    if name == "lora.adapters" and isinstance(old, dict) and isinstance(new, dict):
        texts = [", ".join(each) or "none" for each in (old, new)]
    if name in SIZES:
        texts = [re.sub(r"\{'min': (.*), 'max': (.*)\}", r"\1 to \2", text) for text in texts]
    is_plain = (
        name != "kv_store.url" and texts[0] != texts[1] and all(len(text) < 100 and "{'" not in text for text in texts)
    )
    return f"{name}: {texts[0]} → {texts[1]}" if is_plain else f"{name}: changed"
