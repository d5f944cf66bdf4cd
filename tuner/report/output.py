"""Delivers a benchmark's result: to the terminal, to a JSON file, to an HTML page."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tune.engine.errors import EngineError
from tune.tuner.bench import results
from tune.tuner.commands.bench.flags import OutputFlags
from tune.tuner.recipe import destinations
from tune.tuner.recipe.files import Loaded
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import json_text, print_json, say
from tune.tuner.storage import saving


class Output:
    """Made before the run, when it checks that its files can be written."""

    def __init__(self, flags: OutputFlags, loaded: Loaded) -> None:
        self._flags, self._recipe = flags, loaded.recipe
        self._sources = destinations.sources_of(loaded)
        self._saves = flags.save_result or flags.result_filename is not None
        result = self._result_path("result.json") if self._saves else None
        destinations.check({"--result-filename": result, "--report": flags.report}, loaded)

    def deliver(self, kind: str, figures: dict[str, Any], sheet: Sheet, draw: Callable[[Any], list[Any]]) -> None:
        """`draw` is given the module of plots, which takes a while to import."""
        recipe = self._recipe
        document = results.document(kind, recipe, figures)
        if self._flags.json:
            print_json(document)
            for warning in sheet.warnings:
                say(warning, "yellow")
        else:
            sheet.print()
        if self._saves:
            name = re.sub(r"[^\w.-]+", "-", f"{kind}-{Path(document['model_id']).name:.100}-{document['date']}.json")
            path = self._result_path(name)
            if not self._flags.result_filename:  # another run may have ended in the same second
                path = saving.unclaimed(path, is_own=lambda _: False)
            write_result(path, json_text(document), self._sources)
        if self._flags.report:
            from tune.tuner.report import page, plots

            workload = str(recipe.workload) if kind in ("serve", "sweep") else recipe.workload.requests
            about = {"Model": document["model_id"], "Workload": workload, "Date": document["date"]}
            write_result(self._flags.report, page.render(sheet, about, draw(plots)), self._sources)

    def _result_path(self, default_name: str) -> Path:
        return Path(self._flags.result_dir or "", self._flags.result_filename or default_name)


def write_result(path: Path, text: str, sources: Iterable[Path]) -> None:
    try:
        kept = saving.save(path, text, may_lose=destinations.is_own_result, sources=sources)
    except OSError as error:
        raise EngineError(f"cannot write {path}: {error.strerror}") from error
    say(f"Wrote {path}" + (f". The file that was there is kept as {kept}." if kept else ""))
