"""Chooses the launcher for a deployment's replicas: this machine, headless nodes, or Ray."""

from collections.abc import Callable
from typing import Protocol

from tune.engine.runtime.nodes import Launcher, LocalLauncher
from tune.tuner.deploy.plan.revision import Revision
from tune.tuner.recipe.schema import Recipe


class RecipeLauncher(Launcher, Protocol):
    """A launcher that lasts as long as its deployment, through updates of the recipe."""

    def follow(self, recipe: Recipe) -> None:
        """Takes the recipe after each update."""

    def close(self) -> None: ...


class _OneMachineLauncher(LocalLauncher):
    """The local launcher, which depends on nothing in the recipe and holds nothing."""

    def follow(self, recipe: Recipe) -> None:
        pass

    def close(self) -> None:
        pass


def open_launcher(revision: Revision, socket_folder: str, on_news: Callable[[str], None]) -> RecipeLauncher:
    """`on_news` gets a line, on any thread, when a node joins, is refused or is lost."""
    recipe = revision.recipe
    if recipe.cluster.is_one_machine:
        return _OneMachineLauncher(socket_folder)
    from tune.tuner.deploy.cluster import headless, on_ray

    if recipe.cluster.launcher == "ray":
        return on_ray.RayLauncher(recipe, socket_folder, on_news)
    return headless.HeadLauncher(recipe, headless.cluster_key(revision.desired.environment), socket_folder, on_news)
