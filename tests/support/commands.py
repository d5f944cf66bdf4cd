"""Runs the real `tune` command."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.fork_server import ForkServer

TUNE = [sys.executable, "-m", "tune.cli"]
ENGINE, API_SERVER = "tune.engine.launch.core_process", "tune.engine.server.process"
WORKER = "tune.engine.launch.worker_process"

# A model that needs no files, and whose answers can take as long as a test likes.
_CONFIG = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 256, "intermediate_size": 64}
_CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 200_000}
ENDLESS = ["no/files", "model.load_format=dummy", f"model.config={json.dumps(_CONFIG)}", "cache.memory=512MiB"]


_FORK_SERVER = ForkServer()


def tune(*arguments, env=None, timeout=300):
    """Runs a command in a process of its own, which is forked with its imports done wherever that is the same."""
    environment = os.environ | {name: os.fspath(value) for name, value in (env or {}).items()}
    if not _FORK_SERVER.can_run(environment):
        return tune_executable(*arguments, env=env, timeout=timeout)
    return _FORK_SERVER.run([str(argument) for argument in arguments], environment, timeout)


def tune_executable(*arguments, env=None, timeout=300):
    """Runs the installed program from scratch, for tests of how it starts: its imports, its time, its hash seed."""
    command = [Path(sys.executable).with_name("tune"), *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout, env=environment
    )


def ps():
    return {each["name"]: each for each in json.loads(tune("ps", "--json").stdout)["deployments"]}


def samples(url, **options):
    """Tests poll this, and loading the trusted certificates would be most of its work."""
    text = httpx.get(f"{url}/metrics", **{"verify": False} | options).raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def metrics(url, **options):
    """Returns each series' value, summed over its labels."""
    found = {}
    for sample in samples(url, **options):
        found[sample.name] = found.get(sample.name, 0) + sample.value
    return found


@dataclass
class Up:
    process: subprocess.Popen
    url: str = ""
    output: str = ""  # so far

    def child(self, module):
        (child,) = self.children(module)
        return child

    def children(self, module):
        return [c for c in psutil.Process(self.process.pid).children() if not is_gone(c) and module in c.cmdline()]

    def end(self, timeout_s=30):
        """Returns the exit code, once all output is there."""
        code = self.process.wait(timeout_s)
        self.reader.join(timeout_s)
        return code

    def read(self):
        for line in self.process.stdout:
            self.output += line


@contextmanager
def running(*arguments, env=None, prefix=()):
    """Yields a `tune up` as soon as it has been started."""
    with subprocess.Popen(
        [*prefix, *TUNE, "up", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
    ) as process:
        server = Up(process)
        server.reader = threading.Thread(target=server.read, daemon=True)
        server.reader.start()
        try:
            yield server
        finally:
            process.send_signal(signal.SIGQUIT)
            server.end()
            print(server.output)  # shown if the test fails


@contextmanager
def up(*arguments, env=None, prefix=()):
    """Yields once `tune up` is serving on a free port."""
    with running("server.port=0", *arguments, env=env, prefix=prefix) as server:
        eventually(lambda: "Ctrl-C stops it" in server.output or not server.reader.is_alive(), 300)
        assert server.process.poll() is None and "Ready in" in server.output, f"tune up ended:\n{server.output}"
        server.url = server.output.partition("Ready in")[2].split()[3].removesuffix("/v1")
        yield server


def eventually(condition, timeout_s=30):
    """A condition that takes work to check is checked less often, which leaves the cores to what it waits for."""
    deadline, cpu_s = time.monotonic() + timeout_s, time.thread_time()
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(max(0.02, 5 * (time.thread_time() - cpu_s)))
        cpu_s = time.thread_time()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()
