"""The settings that a search may try."""

from typing import Any

from tune.tuner.recipe.schema import Recipe, declared_knobs

Space = dict[str, list[Any]]
Settings = dict[str, Any]


def space_of(recipe: Recipe) -> Space:
    """Returns the recipe's `search.space`, or else what the knobs declare. The recipe's own values come first."""
    declared = {
        name: field.json_schema_extra["search"] for name, field in declared_knobs().items() if field.json_schema_extra
    }
    return {
        name: list(dict.fromkeys([recipe.get(name), *(recipe.changed({name: value}).get(name) for value in values)]))
        for name, values in (recipe.search.space or declared).items()
    }
