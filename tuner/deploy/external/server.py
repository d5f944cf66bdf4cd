"""Runs a server that is not tune's own, from a recipe's `external.command`."""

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
from tune.engine.runtime.children import (
    API_KEY_VARIABLE,
    OUT_OF_MEMORY_HINT,
    Ended,
    EventHandler,
    OutputReader,
    ProcessEnvironment,
    ProcessId,
)
from tune.engine.runtime.messages import Drain, Instruction, Ready
from tune.tuner.deploy.external import guard
from tune.tuner.recipe.schema import Recipe

EXTERNAL_SERVER = "server"  # its role


def command_of(recipe: Recipe, port: int, process_env: ProcessEnvironment) -> tuple[list[str], dict[str, str]]:
    """Returns the server's arguments and its whole environment. Raises if there is no such program."""
    assert recipe.external
    command, own_variables = recipe.external.filled(recipe.model.name, recipe.server.host, port)
    environment = {**process_env.environment, **own_variables}
    program = command[0] if command else ""
    resolved = os.path.join(process_env.cwd or "", program) if os.sep in program else program
    if not shutil.which(resolved, path=environment.get("PATH")):
        raise ConfigError(f"external.command: there is no program {program!r}; install it, or give its path")
    return command, environment


class ExternalServer:
    """A handle on an external server, which runs under a guard process. It is ready once `ready_path` answers 200.

    It reports the events of a child of tune's own, but it sends no heartbeats, so a freeze goes unnoticed.
    """

    freeze_timeout_s = 0.0

    def __init__(
        self,
        recipe: Recipe,
        on_event: EventHandler,
        *,
        url: str,
        port: int,
        start_timeout_s: float,
        process_env: ProcessEnvironment,
        socket_folder: str,
    ) -> None:
        assert recipe.external
        command, environment = command_of(recipe, port, process_env)
        self._program = os.path.basename(command[0])
        self._on_event = on_event
        api_key = environment.get(API_KEY_VARIABLE)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._guard = subprocess.Popen(
            [sys.executable, "-I", guard.__file__, socket_folder, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=process_env.usable_cwd,
            start_new_session=True,
        )
        assert self._guard.stdout
        self._output = OutputReader(io.BufferedReader(self._guard.stdout), on_event)  # type: ignore[type-var]
        self.processes = [ProcessId(EXTERNAL_SERVER, self._guard.pid)]
        ready_url = url + recipe.external.ready_path
        threading.Thread(target=self._watch, args=(ready_url, start_timeout_s), daemon=True).start()

    def tell(self, message: Instruction) -> None:
        if isinstance(message, Drain):
            self._send_order(guard.TERMINATE)

    def kill(self) -> None:
        self._send_order(guard.STOP)

    def _send_order(self, order: bytes) -> None:
        assert self._guard.stdin
        with contextlib.suppress(OSError, ValueError):  # it has ended
            self._guard.stdin.write(order)

    def _watch(self, ready_url: str, timeout_s: float) -> None:
        """The server's whole life, on a thread of its own."""
        is_ready = self._wait_until_ready(ready_url, timeout_s)
        has_timed_out = not is_ready and self._guard.poll() is None
        if is_ready:
            self._on_event(Ready())
        elif has_timed_out:
            self.kill()
        code = self._wait_for_exit()
        if has_timed_out:
            cause = (
                f"did not answer {ready_url} with 200 in {timeout_s:.0f} s (see external.start_timeout and ready_path)"
            )
        elif code == 128 + signal.SIGKILL:
            cause = f"exited with code {code}{OUT_OF_MEMORY_HINT}"
        else:
            cause = f"exited with code {code}"
        self._on_event(Ended(EngineError(f"{self._program} {cause}{self._output.last_output()}")))

    def _wait_until_ready(self, url: str, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        with httpx.Client(headers=self._headers, timeout=1, trust_env=False) as client:
            while time.monotonic() < deadline and self._guard.poll() is None:
                with contextlib.suppress(httpx.HTTPError):
                    if client.get(url).status_code == 200:
                        return True
                time.sleep(0.1)
        return False

    def _wait_for_exit(self) -> int:
        assert self._guard.stdin
        code = self._guard.wait()
        self._guard.stdin.close()
        if code < 0:  # the guard itself was killed, so the server still runs, in the guard's session
            for pid in psutil.pids():
                with contextlib.suppress(OSError):
                    if pid and os.getsid(pid) == self._guard.pid:
                        os.kill(pid, signal.SIGKILL)
        return code
