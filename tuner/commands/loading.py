"""Loads the recipe that a command means, which may be that of a running deployment."""

from collections.abc import Sequence

from tune.tuner.deploy.registry import control
from tune.tuner.deploy.registry import records as registry
from tune.tuner.recipe import files
from tune.tuner.recipe.files import Loaded, RecipeText
from tune.tuner.recipe.schema import Recipe


def load_recipe(arguments: Sequence[str] | None, defaults: Sequence[str] = ()) -> Loaded:
    """Reads a command's `[RECIPE] [KEY=VALUE]...`, as `files.load` does.

    If no recipe is named, it is ./recipe.yaml, else that of the only running deployment, else smollm2.
    """
    return files.load(arguments or [], defaults, find_default=_recipe_of_only_deployment)


def recipe_of(deployment: registry.DeploymentRecord) -> Recipe:
    """Returns the recipe that a running deployment was started with."""
    return files.parse(deployment.recipe_yaml, f"the deployment at {deployment.url}", _variables_of(deployment))


def _recipe_of_only_deployment() -> RecipeText | None:
    deployments = registry.running()
    if len(deployments) != 1:
        return None
    (deployment,) = deployments
    origin = f"the running deployment at {deployment.url}"
    return RecipeText(yaml=deployment.recipe_yaml, origin=origin, variables=_variables_of(deployment))


def _variables_of(deployment: registry.DeploymentRecord) -> dict[str, str]:
    """Asks the supervisor for the values of the recipe's ${VARIABLES}. They may be secret, so no file holds them."""
    if "${" not in deployment.recipe_yaml:
        return {}
    return control.ask(deployment, control.Describe()).status.variables
