"""What `tune up` would do with a recipe. `tune plan` shows it, and `tune up` does it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from tune.engine.children import Surroundings
from tune.engine.errors import ConfigError, EngineError, NotEnoughMemory
from tune.engine.knobs import format_bytes
from tune.engine.models import hub
from tune.engine.placement import choose_gpu
from tune.engine.speculative.files import fetch
from tune.tuner.deploy import control, registry
from tune.tuner.deploy.changes import wanted_here
from tune.tuner.deploy.control import BUSY, Apply, Change, Describe, Done, Said, Wanted
from tune.tuner.deploy.external import command_of
from tune.tuner.deploy.layout import Layout
from tune.tuner.deploy.listener import check_tls
from tune.tuner.recipe.schema import Recipe


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    wanted: Wanted
    layout: Layout | None  # an external server's is unknown
    record: registry.Record | None  # of the deployment that runs under this name
    change: Change | None

    @classmethod
    def of(cls, recipe: Recipe, *, always_sized: bool = True) -> Self:
        """Downloads no weights. Raises if the recipe cannot fit. Unless `always_sized`, a live change is not sized."""
        check_tls(recipe.server)
        folder = None if recipe.external else hub.locate(recipe.model, weights=False)
        wanted, record = wanted_here(recipe, folder), registry.find(recipe.name)
        now = control.ask(record, Describe(wanted)) if record else None
        if now and now.status.state in BUSY:
            raise EngineError(f"{recipe.name} is {now.status.state}; try again once that is done")
        change, layout = now.change if now else None, None
        if not recipe.external and (always_sized or not change or not change.is_in_place):
            try:
                layout = Layout.of(recipe, folder, now.status if now else None)
            except NotEnoughMemory as error:
                if choose_gpu(recipe.device, []):  # its errors say whether other programs are to blame
                    raise
                raise NotEnoughMemory(f"{error}{registry.memory_advice(but=recipe.name)}") from None
        return cls(recipe, wanted, layout, record, change)

    @property
    def obstacle(self) -> str | None:
        """Says why the old and the new engine cannot run side by side, if an update needs that."""
        if not self.change or self.change.is_in_place:
            return None
        if self.change.action == "recreate":
            return "the old and the new server cannot share the port"
        if self.layout and not self.layout.fits_beside:
            return (
                f"the new engine needs {format_bytes(self.layout.total_bytes)} with its cache, and beside the old one "
                f"only {format_bytes(self.layout.available_bytes)} is available"
            )
        return None

    def download(self) -> Wanted:
        if not self.recipe.external:
            return wanted_here(self.recipe, fetch(self.recipe))
        if not self.change or not self.change.is_in_place:
            command_of(self.recipe, 0, Surroundings(self.wanted.environment))  # before anything is stopped for it
        return self.wanted

    def update(self, recreate: bool, hear: Callable[[Said], None]) -> Done:
        assert self.record
        if self.obstacle and not recreate:
            raise ConfigError(
                f"{self.obstacle}. Add --recreate to stop the old one first; requests wait or fail meanwhile."
            )
        wanted = self.download()
        # A share of the host's memory must not shrink because the old engine is still there.
        if self.layout and not self.layout.gpu and not recreate:
            wanted = replace(wanted, cache_bytes=self.layout.cache.size_bytes)
        return control.ask(self.record, Apply(wanted, recreate), hear)
