"""`tune schema`: prints the JSON Schema of a recipe."""

from tune.tuner.recipe.json_schema import json_schema
from tune.tuner.report.terminal import print_json


def run() -> None:
    print_json(json_schema())
