"""`tune cp`: copies a recipe to a file of the user's own."""

from pathlib import Path

from tune.tuner.recipe import files
from tune.tuner.report.terminal import say


def run(recipe: str, destination: Path, *, force: bool) -> None:
    written = files.copy(recipe, destination, force)
    say(f"Wrote {written}")
