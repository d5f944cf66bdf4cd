"""`tune logs`: prints a deployment's log."""

import contextlib
import sys

from tune.tuner.deploy.registry import log
from tune.tuner.report.terminal import write


def run(name: str | None, *, follow: bool, tail: int | None) -> None:
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C is the normal end of --follow
        for line in log.read(log.find(name), tail, follow):
            write(line, sys.stdout)
