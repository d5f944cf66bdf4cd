"""The settings that a search may try."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Self

from tune.engine.config.schema import SIZES, EngineConfig
from tune.engine.runtime.placement import choose_gpu
from tune.kernels import host
from tune.tuner.recipe.external import PARAM_PREFIX
from tune.tuner.recipe.schema import Recipe, declared_knobs
from tune.tuner.search import layouts

Settings = dict[str, Any]

_METHOD = "speculative.method"
_DECLARED = {name: field.json_schema_extra for name, field in declared_knobs(EngineConfig).items()}


def is_live(knob: str) -> bool:
    return knob in _DECLARED and bool(_DECLARED[knob]["live"])


@dataclass(frozen=True)
class Space:
    """The candidates are the recipe's own settings, and every combination of the choices."""

    own: Settings
    choices: dict[str, list[Any]]

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        defaults = {name: [recipe.get(name), *values] for name, values in _default_choices(recipe).items()}
        choices = {
            name: list(dict.fromkeys(_as_read(recipe, name, value) for value in values))
            for name, values in (defaults | recipe.search.space).items()
        }
        return cls({name: recipe.get(name) for name in choices}, choices)

    @property
    def nearest_own(self) -> Settings:
        return {
            name: self.own[name] if self.own[name] in values else values[0] for name, values in self.choices.items()
        }

    @property
    def size(self) -> int:
        return math.prod(map(len, self.choices.values())) + (self.nearest_own != self.own)

    def changes(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if value != self.own[name]}


def _as_read(recipe: Recipe, name: str, value: object) -> object:
    """One pool's size may be valid only together with the other's."""
    with contextlib.suppress(*[ValueError] * (name in SIZES)):
        return recipe.changed({name: value}).get(name)
    return value


def speculates(recipe: Recipe) -> bool:
    return any(method != "none" for method in (recipe.speculative.method, *recipe.search.space.get(_METHOD, ())))


def can_be_simulated(recipe: Recipe) -> bool:
    """Only real text shows how many drafts are accepted, and only real processes how they share a machine."""
    has_several_servers = recipe.server.api_servers > 1
    return not (recipe.external or speculates(recipe) or layouts.is_searched(recipe) or has_several_servers)


def cores_of(recipe: Recipe) -> int:
    """On GPUs, it counts those."""
    if choose_gpu(recipe.device, []):
        return recipe.num_workers
    return host.usable_cores() if recipe.device.threads == "auto" else recipe.device.threads * recipe.num_workers


def _default_choices(recipe: Recipe) -> dict[str, list[Any]]:
    if recipe.external:
        return {PARAM_PREFIX + name: list(values) for name, values in recipe.external.values.items()}
    if not can_be_simulated(recipe):  # every trial is a real run, and most need a restart
        drafting: dict[str, list[Any]] = {_METHOD: ["none", "ngram"], "speculative.num_speculative_tokens": [2, 4, 8]}
        few: dict[str, list[Any]] = layouts.default_choices(recipe) if layouts.is_searched(recipe) else {}
        return few | (drafting if speculates(recipe) else {}) | {"scheduler.max_num_batched_tokens": [64, 256]}
    space = {name: declared["search"] for name, declared in _DECLARED.items() if declared["search"]}
    if choose_gpu(recipe.device, []):  # it has most of the memory already, and no use for threads
        return {name: values for name, values in space.items() if name != "cache.memory"}
    if recipe.cache.memory != "auto":  # a stated size is a limit, which only search.space lifts
        del space["cache.memory"]
    # One core fewer leaves one to the API server.
    cores = cores_of(recipe)
    return space | {"device.threads": sorted({cores - 1, cores // 2, cores // 4} - {0}, reverse=True)}
