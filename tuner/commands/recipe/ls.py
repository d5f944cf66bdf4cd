"""`tune ls`: lists the built-in recipes."""

from tune.tuner.recipe import files
from tune.tuner.report.terminal import print_json, say

FORMAT_VERSION = 1


def run(*, json: bool) -> None:
    recipes = files.built_ins()
    if json:
        print_json({"version": FORMAT_VERSION, "kind": "ls", "recipes": recipes})
        return
    for recipe in recipes:
        say(f"{recipe['name']:16}{recipe['model']}\n{'':16}{recipe['about']}", stderr=False)
