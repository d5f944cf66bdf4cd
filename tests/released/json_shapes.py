"""Compares today's JSON with a sample's, where only keys and types can be expected to agree."""

import json

from released.sample_machine import SAMPLES


def sample_result(name):
    return json.loads((SAMPLES / f"results/{name}.json").read_text())


def shape_changes(old, new, path=""):
    """Lists the keys of `old` that `new` lacks, and the values of another type. Any value may be null."""
    if old is None or new is None:
        return []
    if type(old) is not type(new):
        return [f"{path} was {type(old).__name__} and is {type(new).__name__}"]
    changes = []
    if isinstance(old, dict):
        for key, value in old.items():
            changes += shape_changes(value, new[key], f"{path}.{key}") if key in new else [f"{path}.{key} is gone"]
    if isinstance(old, list) and old:
        changes += shape_changes(old[0], new[0], f"{path}[0]") if new else [f"{path} is empty"]
    return changes


def assert_same_format(old, new):
    assert shape_changes(old, new) == []
    assert (new["version"], new.get("kind")) == (old["version"], old.get("kind"))
