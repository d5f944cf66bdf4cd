"""`tune bench compare`: shows how two saved results differ."""

from pathlib import Path

from tune.tuner.bench import results
from tune.tuner.bench.compare import compare
from tune.tuner.report.bench import comparison_sheet
from tune.tuner.report.terminal import print_json


def run(path_a: Path, path_b: Path, *, json: bool) -> None:
    comparison = compare(path_a, path_b)
    if json:
        print_json({"version": results.FORMAT_VERSION, "kind": "compare", **vars(comparison)})
    else:
        comparison_sheet(comparison).print()
