"""Runs the real `tune` command."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

TUNE = [sys.executable, "-m", "tune.cli"]


def tune(*arguments, env=None, timeout=300):
    command = [*TUNE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {}))


@dataclass
class Up:
    process: subprocess.Popen
    url: str
    output: str

    def child(self, module):
        (child,) = [c for c in psutil.Process(self.process.pid).children() if module in c.cmdline()]
        return child


@contextmanager
def up(*arguments, env=None):
    """Yields once `tune up` is serving on a free port."""
    process = subprocess.Popen(
        [*TUNE, "up", "server.port=0", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
    )
    try:
        output = ""
        while "Ctrl-C stops it" not in output:
            line = process.stdout.readline()
            assert line, f"tune up ended:\n{output}"
            output += line
        url = next(word for word in output.split() if word.startswith("http://"))
        yield Up(process, url.removesuffix("/v1"), output)
    finally:
        process.terminate()
        process.communicate(timeout=30)


def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
