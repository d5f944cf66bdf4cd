"""Printing. Whatever a user or a server wrote stays text: no markup, no control characters."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

import msgspec
from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def escaped(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str, style: str | None = None, *, stderr: bool = True) -> None:
    """Progress and errors go to stderr, results to stdout. Lines are not wrapped, so commands can be copied."""
    console(stderr=stderr).print(escaped(text), style=style, soft_wrap=True)


def write(text: str, stream: TextIO) -> None:
    """Prints part of a line at once. Tabs stay, since a model may write code."""
    stream.write("\t".join(map(escaped, text.split("\t"))))
    stream.flush()


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def print_json(value: object) -> None:
    sys.stdout.write(json_text(value))


def milliseconds(seconds: float) -> str:
    return "-" if math.isnan(seconds) else "∞" if math.isinf(seconds) else f"{seconds * 1e3:,.1f}"


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields a function that counts one done. The bar is redrawn seldom, since it shares cores with the server."""
    from rich.progress import MofNCompleteColumn, Progress

    errors, columns = console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=errors, transient=True, refresh_per_second=1, disable=not errors.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
