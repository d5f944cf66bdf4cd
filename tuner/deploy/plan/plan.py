"""What `tune up` would do with a recipe. `tune plan` shows it, and `tune up` does it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from tune.engine.config.knobs import format_bytes
from tune.engine.errors import ConfigError, EngineError, NotEnoughMemory
from tune.engine.models.drafts.files import fetch
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.engine.runtime.children import Surroundings
from tune.engine.runtime.placement import choose_gpu, would_use_gpu
from tune.tuner.deploy.external.server import command_of
from tune.tuner.deploy.plan.changes import wanted_here
from tune.tuner.deploy.plan.layout import Layout, footprints_of
from tune.tuner.deploy.registry import control
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.registry.control import BUSY, Apply, Change, Describe, Done, Said, Wanted
from tune.tuner.deploy.registry.listener import check_tls
from tune.tuner.recipe.schema import Recipe


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    wanted: Wanted
    footprints: list[list[Footprint]]  # by slot and worker
    layout: Layout | None  # unknown for an external server, and where Ray chooses the machines
    record: registry.Record | None  # of the deployment that runs under this name
    change: Change | None
    misfit: str | None = None  # why `tune up` would fail here all the same

    @classmethod
    def of(cls, recipe: Recipe, *, always_sized: bool = True, anywhere: bool = False) -> Self:
        """Downloads no weights. Raises if the recipe cannot fit. Unless `always_sized`, a live change is not sized.

        A recipe for several machines can be planned `anywhere`.
        """
        check_tls(recipe.server)
        folder = None if recipe.external else hub.locate(recipe.model, weights=False)
        wanted, record = wanted_here(recipe, folder), registry.find(recipe.name)
        now = control.ask(record, Describe(wanted)) if record else None
        if now and now.status.state in BUSY:
            raise EngineError(f"{recipe.name} is {now.status.state}; try again once that is done")
        change, layout = now.change if now else None, None
        footprints = [] if recipe.external else footprints_of(recipe, folder, would_use_gpu(recipe.device))
        if footprints and recipe.cluster.launcher == "local" and (always_sized or not change or not change.is_in_place):
            try:
                layout = Layout.of(recipe, folder, now.status if now else None)
            except ConfigError as error:
                if anywhere and not record and recipe.cluster.nodes > 1:
                    misfit = f"this machine could not be the head: {error}"
                    return cls(recipe, wanted, footprints, None, None, None, misfit)
                if not isinstance(error, NotEnoughMemory):
                    raise
                if choose_gpu(recipe.device, []):  # its errors say whether other programs are to blame
                    raise
                raise NotEnoughMemory(f"{error}{registry.memory_advice(but=recipe.name)}") from None
        return cls(recipe, wanted, footprints, layout, record, change)

    @classmethod
    def preview(cls, recipe: Recipe) -> Self:
        """For `tune plan`. A recipe that states its model's sizes is planned also without access to the model."""
        try:
            return cls.of(recipe, anywhere=True)
        except hub.ModelUnavailable as error:
            if not recipe.model.config or recipe.model.load_format == "dummy":
                raise
            sized = cls.of(recipe.changed({"model.load_format": "dummy"}), anywhere=True)
            reason = f"{' '.join(str(error).splitlines())} These sizes are from model.config."
            return dataclasses.replace(
                sized, change=None, misfit=f"{reason} Also, {sized.misfit}" if sized.misfit else reason
            )

    @property
    def obstacle(self) -> str | None:
        """Says why the old and the new engine cannot run side by side, if an update needs that."""
        if not self.change or self.change.is_in_place:
            return None
        if self.change.action == "recreate":
            return "the old and the new server cannot share the port"
        if self.change.action == "replace" and self.layout and not self.layout.fits_beside:
            return (
                f"the new engine needs {format_bytes(self.layout.total_bytes)} with its cache, and beside the old one "
                f"only {format_bytes(self.layout.available_bytes)} is available"
            )
        return None

    def download(self) -> Wanted:
        """A share of the host's memory must not depend on which engines have loaded first, or are still there."""
        if self.layout:
            wanted = wanted_here(self.recipe, fetch(self.recipe))
            has_company = bool(self.record) or self.recipe.num_workers > 1 or self.recipe.needs_own_store
            is_sized = has_company and not self.layout.gpus and self.recipe.cluster.is_one_machine
            return replace(wanted, cache_bytes=self.layout.cache.size_bytes if is_sized else None)
        if not self.recipe.external:  # nothing starts on this machine
            return self.wanted
        if not self.change or not self.change.is_in_place:
            command_of(self.recipe, 0, Surroundings(self.wanted.environment))  # before anything is stopped for it
        return self.wanted

    def update(self, recreate: bool, hear: Callable[[Said], None]) -> Done:
        assert self.record
        if self.obstacle and not recreate:
            raise ConfigError(
                f"{self.obstacle}. Add --recreate to stop the old one first; requests wait or fail meanwhile."
            )
        return control.ask(self.record, Apply(self.download(), recreate), hear)
