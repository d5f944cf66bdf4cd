"""`tune import` and `tune export k8s`: convert between a recipe and another system's settings."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from tune.tuner.commands.loading import load_recipe
from tune.tuner.deploy import kubernetes
from tune.tuner.recipe import files, vllm
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.terminal import say, write


def import_vllm(source: Sequence[str], *, model: str | None, out: Path | None, force: bool) -> None:
    """`source` is the name of a config file, or the words of a command line."""
    imported = vllm.import_recipe(source, model)
    notes = [f"Not carried over: {each}" for each in imported.left_behind] + imported.notes
    _print_or_save(imported.text, out, force, notes)


def export_k8s(arguments: Sequence[str] | None, *, image: str, gpu: bool | None, out: Path | None, force: bool) -> None:
    loaded = load_recipe(arguments)
    show_recipe(loaded, with_workload=False)
    exported = kubernetes.export(loaded.recipe, image, gpu)
    _print_or_save(exported.text, out, force, exported.notes, loaded.files)


def _print_or_save(text: str, out: Path | None, force: bool, notes: list[str], sources: Iterable[Path] = ()) -> None:
    if out:
        files.write(text, out, force, sources)
        say(f"Wrote {out}")
    else:
        write(text, sys.stdout)
    for note in notes:
        say(note, "yellow")
