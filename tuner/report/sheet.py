"""A report's words and tables, which the terminal and the HTML page both show."""

from dataclasses import dataclass, field

from rich import box
from rich.table import Column, Table

from tune.tuner.report.terminal import console, say


@dataclass
class Sheet:
    title: str
    warnings: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    table: list[list[str]] = field(default_factory=list)  # the first row is the header
    notes: list[str] = field(default_factory=list)
    lead: str = ""  # the finding, in a sentence

    def print(self, *, stderr: bool = False) -> None:
        if self.lead:
            say(self.lead, "bold", stderr=stderr)
        for warning in self.warnings:
            say(warning, "bold yellow", stderr=stderr)
        for label, text in self.facts.items():
            say(f"{label + ':':<12}{text}", stderr=stderr)
        if self.table:
            (first, *others), *rows = self.table
            are_phrases = all(" " in row[0] for row in rows)  # which can wrap, so that no figure has to
            columns = [
                Column(first, no_wrap=not are_phrases, overflow="fold"),
                *(Column(name, justify="right", overflow="fold") for name in others),
            ]
            table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
            for row in rows:
                table.add_row(*row)
            console(stderr=stderr).print(table)
        for note in self.notes:
            say(note, stderr=stderr)
