"""The process of a server that is not tune's own."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NoReturn

import httpx

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench.target import authorization
from tune.tuner.deploy import guard
from tune.tuner.report.terminal import say

_LINES_KEPT = 8
_MAX_LINE_BYTES = 2000


class ExternalServer:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], quiet: bool) -> None:
        environment = os.environ | dict(env)
        if not command or not shutil.which(command[0], path=environment.get("PATH")):
            raise ConfigError(
                f"external.command: there is no program {next(iter(command), '')!r}; install it, or give its path"
            )
        self._name, self._tail = os.path.basename(command[0]), deque[str](maxlen=_LINES_KEPT)
        self._process = subprocess.Popen(
            [sys.executable, "-I", guard.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_output, args=(quiet,), daemon=True)
        self._reader.start()

    def wait_until_ready(self, url: str, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with httpx.Client(headers=authorization(), timeout=1, trust_env=False) as client:
            while time.monotonic() < deadline:
                self.check()
                with contextlib.suppress(httpx.HTTPError):
                    if client.get(url).status_code == 200:
                        return
                time.sleep(0.1)
        self._fail(f"did not answer {url} with 200 in {timeout_s:.0f} s (see external.start_timeout and ready_path)")

    def check(self) -> None:
        if self._process.poll() is not None:
            self.wait_for_failure()

    def wait_for_failure(self) -> NoReturn:
        code = self._process.wait()
        self._reader.join(1)
        self._fail(f"exited with code {code}" + "; the system may have run out of memory" * (code == 137))

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def _fail(self, how: str) -> NoReturn:
        output = "".join(f"\n  {line}" for line in list(self._tail))
        raise EngineError(f"{self._name} {how}" + f". Its last output:{output}" * bool(output))

    def _read_output(self, quiet: bool) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while line := output.readline(_MAX_LINE_BYTES):
                self._tail.append(text := line.decode(errors="replace").rstrip())
                if not quiet:
                    say(text)
