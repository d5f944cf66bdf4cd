"""The process of a server that is not tune's own."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import httpx
import psutil

from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.children import API_KEY_VARIABLE, Ended, Listener, Output, ProcessId, Surroundings
from tune.engine.runtime.messages import Drain, Instruction, Ready
from tune.tuner.deploy.external import guard
from tune.tuner.recipe.schema import Recipe


def command_of(recipe: Recipe, port: int, surroundings: Surroundings) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments and the whole environment. Raises if there is no such program."""
    assert recipe.external
    command, env = recipe.external.filled(recipe.model.name, recipe.server.host, port)
    environment, program = {**surroundings.environment, **env}, next(iter(command), "")
    local = os.path.join(surroundings.cwd or "", program) if os.sep in program else program
    if not shutil.which(local, path=environment.get("PATH")):
        raise ConfigError(f"external.command: there is no program {program!r}; install it, or give its path")
    return command, environment


class ExternalServer:
    """Behaves like a Child, except that it sends no beats, so nobody notices if it freezes."""

    freeze_timeout_s = 0.0

    def __init__(
        self,
        recipe: Recipe,
        url: str,
        port: int,
        start_timeout_s: float,
        listener: Listener,
        surroundings: Surroundings,
        socket_folder: str = "",
    ) -> None:
        assert recipe.external
        command, environment = command_of(recipe, port, surroundings)
        self._name, self._listener = os.path.basename(command[0]), listener
        self._headers = {"Authorization": f"Bearer {key}"} if (key := environment.get(API_KEY_VARIABLE)) else {}
        self._process = subprocess.Popen(
            [sys.executable, "-I", guard.__file__, socket_folder, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=surroundings.usable_cwd,
            start_new_session=True,
        )
        assert self._process.stdout
        self.pid, self._output = self._process.pid, Output(io.BufferedReader(self._process.stdout), listener)  # type: ignore[type-var]
        self.processes = [ProcessId("server", self.pid)]
        ready_url = url + recipe.external.ready_path
        threading.Thread(target=self._watch, args=(ready_url, start_timeout_s), daemon=True).start()

    def tell(self, message: Instruction) -> None:
        if isinstance(message, Drain):
            self._order(guard.TERMINATE)

    def kill(self) -> None:
        self._order(guard.STOP)

    def check(self) -> None:
        if self._process.returncode is not None:
            raise self._exit_error()

    def close(self) -> None:
        self.kill()
        self._process.wait()

    def _order(self, order: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has ended
            self._process.stdin.write(order)

    def _watch(self, ready_url: str, timeout_s: float) -> None:
        if self._gets_ready(ready_url, timeout_s):
            self._listener(Ready())
        elif self._process.poll() is None:
            advice = "see external.start_timeout and ready_path"
            self._end(f"{self._name} did not answer {ready_url} with 200 in {timeout_s:.0f} s ({advice})")
            return
        self._process.wait()
        self._end(None)

    def _gets_ready(self, url: str, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        with httpx.Client(headers=self._headers, timeout=1, trust_env=False) as client:
            while time.monotonic() < deadline and self._process.poll() is None:
                with contextlib.suppress(httpx.HTTPError):
                    if client.get(url).status_code == 200:
                        return True
                time.sleep(0.1)
        return False

    def _end(self, cause: str | None) -> None:
        assert self._process.stdin
        self.close()
        self._process.stdin.close()
        for orphan in psutil.pids() if self._process.returncode < 0 else ():  # the guard itself was killed
            with contextlib.suppress(OSError):
                if orphan and os.getsid(orphan) == self.pid:
                    os.kill(orphan, signal.SIGKILL)
        self._listener(Ended(EngineError(cause + self._output.ending()) if cause else self._exit_error()))

    def _exit_error(self) -> EngineError:
        hint = "; the system may have run out of memory" * (self._process.returncode == 137)
        return EngineError(f"{self._name} exited with code {self._process.returncode}{hint}{self._output.ending()}")
