"""Starts an engine's core and worker processes as forks of a process that has imported torch.

Importing torch is most of the life of a worker with a tiny model. A fork runs the same main function over the same
pipe, but it is no child of the test and has another command line. Tests of the processes themselves start real ones.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import threading
from contextlib import contextmanager
from multiprocessing.reduction import DupFd
from types import SimpleNamespace
from unittest import mock

from support import interpreter

CHILD_MAIN = "tune.engine.runtime.child_main"
FORKED_MODULES = ("tune.engine.launch.core_process", "tune.engine.launch.worker_process")

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *FORKED_MODULES,
        "tune.engine.executor.inline",
        "triton.runtime.interpreter",
        "pytest",  # each fork imports the parent's main script
    ]
)


class _Descriptor:
    """A file descriptor that a fork receives a copy of, when this is among its arguments."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _receive_descriptor, (DupFd(self._number),)


def _receive_descriptor(sent):
    return sent.detach()


def _run_child(module, descriptor, environment):
    os.environ.clear()
    os.environ.update(environment)
    interpreter.speed_up()
    sys.modules.pop(CHILD_MAIN)  # or runpy warns that it runs a second time, as it does in a real child
    sys.argv[1:] = [module, str(descriptor)]
    runpy.run_module(CHILD_MAIN, run_name="__main__")


class Fork:
    """The part of subprocess.Popen that the engine uses for a child whose output it does not read."""

    stdout = None

    def __init__(self, module, descriptor, environment):
        arguments = (module, _Descriptor(descriptor), environment)
        self._process = _CONTEXT.Process(target=_run_child, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.has_ended = threading.Event()

    def kill(self):
        self._process.kill()

    def wait(self):
        self._process.join()
        self.has_ended.set()
        return self._process.exitcode


@contextmanager
def forked_engines():
    """Inside, engines fork their processes. Checks at the end that each has ended with its engine."""
    forks = []

    def start(command, *arguments, **options):
        if CHILD_MAIN not in command or command[-2] not in FORKED_MODULES:
            return subprocess.Popen(command, *arguments, **options)
        assert options["stdout"] != subprocess.PIPE and options["cwd"] is None and len(options["pass_fds"]) == 1
        forks.append(Fork(command[-2], int(command[-1]), options["env"]))
        return forks[-1]

    with mock.patch("tune.engine.runtime.children.subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start})):
        yield
    if not all(fork.has_ended.is_set() for fork in forks):
        gc.collect()  # an LLM stops its workers when it is collected
    assert [fork.pid for fork in forks if not fork.has_ended.is_set()] == []
