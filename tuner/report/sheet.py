"""A report's text and table, in a form that both the terminal and the HTML page can show."""

from dataclasses import KW_ONLY, dataclass, field

from rich import box
from rich.table import Column, Table

from tune.tuner.report.terminal import console, say


@dataclass(frozen=True)
class Section:
    """A further table of a report, under a title and above its notes. The first row is the header."""

    title: str
    table: list[list[str]]
    notes: list[str] = field(default_factory=list)


@dataclass
class Sheet:
    """The contents of a report. They are shown in this order: lead, warnings, facts, table, notes, sections."""

    title: str  # shown only on the HTML page
    warnings: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)  # by label
    _: KW_ONLY
    table: list[list[str]] = field(default_factory=list)  # the first row is the header
    notes: list[str] = field(default_factory=list)
    lead: str = ""  # the finding, in a sentence
    sections: list[Section] = field(default_factory=list)

    def print(self, *, stderr: bool = False) -> None:
        if self.lead:
            say(self.lead, "bold", stderr=stderr)
        for warning in self.warnings:
            say(warning, "bold yellow", stderr=stderr)
        for label, text in self.facts.items():
            say(f"{label + ':':<12}{text}", stderr=stderr)
        if self.table:
            console(stderr=stderr).print(_rich_table(self.table))
        for note in self.notes:
            say(note, stderr=stderr)
        for section in self.sections:
            say(f"\n{section.title}", "bold", stderr=stderr)
            console(stderr=stderr).print(_rich_table(section.table))
            for note in section.notes:
                say(note, stderr=stderr)


def _rich_table(cells: list[list[str]]) -> Table:
    header, *rows = cells
    # In a narrow terminal, labels and headings of several words wrap, so that no figure or word has to.
    labels_can_wrap = all(" " in row[0] for row in rows)
    columns = [Column(header[0], no_wrap=not labels_can_wrap, overflow="fold")]
    for name, *entries in list(zip(*cells, strict=True))[1:]:
        has_spaces = any(" " in text for text in (name, *entries))
        columns.append(Column(name, justify="right", no_wrap=not has_spaces, overflow="fold"))
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    return table
