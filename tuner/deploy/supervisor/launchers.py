"""Chooses what places a deployment's replicas."""

from collections.abc import Callable
from typing import Protocol

from tune.engine.runtime.nodes import Launcher, LocalLauncher
from tune.tuner.deploy.plan.changes import Spec
from tune.tuner.recipe.schema import Recipe


class RecipeLauncher(Launcher, Protocol):
    def follow(self, recipe: Recipe) -> None:
        """Hears of each update."""

    def close(self) -> None: ...


class _OneMachine(LocalLauncher):
    def follow(self, recipe: Recipe) -> None:
        pass

    def close(self) -> None:
        pass


def open_launcher(spec: Spec, socket_folder: str, note: Callable[[str], None]) -> RecipeLauncher:
    if spec.recipe.cluster.is_one_machine:
        return _OneMachine(socket_folder)
    from tune.tuner.deploy.cluster import headless, on_ray

    if spec.recipe.cluster.launcher == "ray":
        return on_ray.RayLauncher(spec.recipe, socket_folder, note)
    return headless.HeadLauncher(spec.recipe, headless.cluster_key(spec.wanted.environment), socket_folder, note)
