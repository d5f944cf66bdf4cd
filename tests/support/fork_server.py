"""Runs `tune` commands in forks of a process that has done their imports, which are most of a short command's time.

A command still has a process of its own, with the caller's folder, environment and umask, its own output, and a
real exit. Run as a script, this file is the server. It ends when the process that started it does.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe

# Neither torch nor transformers: a command that loads them by mistake must still be slow and large.
PRELOADED = [
    "huggingface_hub.hf_api",
    "typer.rich_utils",
    "tune.tuner.recipe.files",
    "tune.tuner.commands.up",
    "tune.tuner.commands.bench.flags",
    "tune.tuner.commands.bench.online",
    "tune.tuner.commands.search",
]
# Prefixes of the variables that Python or those modules read once, at the start. A fork would miss a change to them.
READ_AT_START = ("PYTHON", "HF_", "HOME", "XDG_", "LANG", "LC_", "LD_", "TZ", "OMP_", "PROMETHEUS_", "FORCE_COLOR")


class ForkServer:
    """The caller's handle on a server, which is started by the first command."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._lock = threading.Lock()
        self._socket = None

    def can_run(self, environment):
        return _read_at_start(environment) == _read_at_start(self._environment)

    def run(self, arguments, environment, timeout_s):
        """Does what `subprocess.run` does with `capture_output` and `text`. The command's input is empty."""
        connection, theirs = Pipe()
        stdout, their_stdout = os.pipe()
        stderr, their_stderr = os.pipe()
        with self._lock, theirs:
            self._start_once()
            socket.send_fds(self._socket, [b"!"], [theirs.fileno(), their_stdout, their_stderr])
        os.close(their_stdout)
        os.close(their_stderr)

        command = ["tune", *arguments]
        with connection, ThreadPoolExecutor(2) as readers:
            _send(connection, {"argv": command, "environment": environment, "cwd": os.getcwd(), "umask": _umask()})
            pid = _receive(connection)
            outputs = [readers.submit(_read_to_the_end, pipe) for pipe in (stdout, stderr)]
            try:
                if not connection.poll(timeout_s):
                    raise subprocess.TimeoutExpired(command, timeout_s)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                raise
            return subprocess.CompletedProcess(command, _receive(connection), *(each.result() for each in outputs))

    def _start_once(self):
        if self._socket is None:
            self._socket, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", __file__]
                self._process = subprocess.Popen(command, stdin=theirs, env=self._environment, cwd="/")


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


def _umask():
    mask = os.umask(0o022)
    os.umask(mask)
    return mask


def _send(connection, value):
    connection.send_bytes(json.dumps(value).encode())


def _receive(connection):
    return json.loads(connection.recv_bytes())


def _read_to_the_end(pipe):
    with open(pipe) as file:
        return file.read()


def _fork_for_each_command():
    """Returns a command's file descriptors in each fork. The server itself never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks need not be waited for
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 3)[1]:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def _fork_and_report(connection, outputs):
    """Returns in the command's process. Only a parent can learn an exit code, so this one stays to report it."""
    pid = os.fork()
    if pid == 0:
        return
    try:
        for descriptor in outputs:
            os.close(descriptor)
        _send(connection, pid)
        _send(connection, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(request, outputs):
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # Python's streams remember whether the files that they were opened on can seek.
    for name in ("stdin", "stdout", "stderr"):
        old = getattr(sys, name)
        new = open(old.fileno(), old.mode, encoding=old.encoding, errors=old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
    sys.stderr.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    tempfile.tempdir = None
    sys.argv = request["argv"]


def _main():
    gc.disable()
    for module in PRELOADED:
        with contextlib.suppress(ImportError):  # a command that needs the module will say so
            importlib.import_module(module)
    gc.freeze()
    gc.enable()

    control, *outputs = _fork_for_each_command()
    with Connection(control) as connection:
        request = _receive(connection)
        _fork_and_report(connection, outputs)
    _become(request, outputs)
    runpy.run_module("tune.cli", run_name="__main__")


if __name__ == "__main__":
    _main()
