"""Sends a benchmark's result where the flags ask: to the terminal, to a JSON file, to an HTML page."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from tune.tuner.bench import results
from tune.tuner.commands.bench.flags import OutputFlags
from tune.tuner.commands.bench.overrides import pairs_of
from tune.tuner.recipe import destinations
from tune.tuner.recipe.files import Loaded
from tune.tuner.report.output import write_result
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import json_text, print_json, say
from tune.tuner.storage import saving


class ResultWriter:
    """Prints and saves one benchmark's result. It is made before the run, and refuses files that it could not write."""

    def __init__(self, flags: OutputFlags, loaded: Loaded) -> None:
        self._flags = flags
        self._recipe = loaded.recipe
        self._metadata = pairs_of("--metadata", flags.metadata)
        if flags.label:
            self._metadata["label"] = flags.label
        self._sources = destinations.sources_of(loaded)
        self._saves_json = flags.save_result or flags.result_filename is not None
        json_path = self._json_path("result.json") if self._saves_json else None
        destinations.check({"--result-filename": json_path, "--report": flags.report}, loaded)

    def write(
        self, kind: str, figures: dict[str, Any], sheet: Sheet, make_plots: Callable[[ModuleType], list[Any]]
    ) -> None:
        """`make_plots` is passed `report.plots`, which is imported only for --report since Plotly loads slowly."""
        document = results.document(kind, self._recipe, figures)
        document |= {key: value for key, value in self._metadata.items() if key not in document}
        if self._flags.json:
            print_json(document)
            for warning in sheet.warnings:
                say(warning, "yellow")
        else:
            sheet.print()
        if self._saves_json:
            self._save_json(kind, document)
        if self._flags.report:
            from tune.tuner.report import page, plots

            workload = self._recipe.workload
            about = {
                "Model": document["model_id"],
                "Workload": str(workload) if kind in ("serve", "sweep") else workload.requests,
                "Date": document["date"],
            }
            text = page.render(replace(sheet, facts=about | sheet.facts), make_plots(plots))
            write_result(self._flags.report, text, self._sources)

    def _save_json(self, kind: str, document: dict[str, Any]) -> None:
        default_name = f"{self._flags.label or kind:.60}-{Path(document['model_id']).name:.100}-{document['date']}.json"
        path = self._json_path(re.sub(r"[^\w.-]+", "-", default_name))
        if not self._flags.result_filename:  # another run may have ended in the same second
            path = saving.unclaimed(path, is_own=lambda _: False)
        write_result(path, json_text(document), self._sources)

    def _json_path(self, default_name: str) -> Path:
        return Path(self._flags.result_dir or "", self._flags.result_filename or default_name)
