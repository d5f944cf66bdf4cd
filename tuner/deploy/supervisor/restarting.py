"""Keeps one process or replica running: restarts it with back-off, and gives up on a crash loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterable

from tune.engine.config.knobs import parse_duration_s
from tune.engine.errors import ConfigError, EngineError
from tune.engine.protocol import EngineInfo
from tune.engine.runtime.children import Ended, Event, Listener, Printed, Running
from tune.engine.runtime.messages import Activity, Beat, Instruction, Progress, Ready
from tune.tuner.deploy.registry.log import Log
from tune.tuner.recipe.schema import Lifecycle

_STABLE_S = 30.0  # a process that has served this long starts the count of crashes anew
_LONGEST_WAIT_S = 30


async def start_together(starts: Iterable[Coroutine[None, None, None]]) -> None:
    """The first failure cancels the others."""
    tasks = list(map(asyncio.create_task, starts))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class RestartingProcess:
    def __init__(self, role: str, spawn: Callable[[Listener], Running], policy: Lifecycle, log: Log) -> None:
        self.role, self.restarts, self._crashes = role, 0, 0
        self.addresses: tuple[str, ...] = ()
        self.on_ready: Callable[[], None] = lambda: None
        self.process: Running | None = None
        self.info: EngineInfo | None = None
        self.activity: Activity | None = None
        self._named = f"{role} " * role[-1].isdigit()  # where there are several
        self._spawn, self._policy, self._log = spawn, policy, log
        self._progress: Callable[[str], None] | None = None
        self._ready_at: float | None = None
        self.got_ready, self.ended, self._retired = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.error: ConfigError | EngineError = EngineError(f"the {role} was never started")

    @property
    def is_ready(self) -> bool:
        return self.process is not None and self._ready_at is not None

    @property
    def is_in_a_crash_loop(self) -> bool:
        return not self.is_ready and self._crashes > self._policy.max_restarts

    def set_policy(self, policy: Lifecycle) -> None:
        self._policy = policy
        if self.process:
            self.process.freeze_timeout_s = parse_duration_s(policy.freeze_timeout)

    def tell(self, message: Instruction) -> None:
        if self.process:
            self.process.tell(message)

    def check(self) -> None:
        if not self.is_ready:
            raise EngineError(f"the {self.role} is restarting; try again once `tune ps` shows it ready")

    async def start(self, progress: Callable[[str], None]) -> None:
        """Returns once it is ready, or raises. Nothing is restarted until `keep` runs."""
        self._progress = progress
        self.launch()
        waits = [asyncio.create_task(event.wait()) for event in (self.got_ready, self.ended)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._progress = None
            for wait in waits:
                wait.cancel()
        if self.ended.is_set():
            raise self.error

    async def keep(self, may_give_up: Callable[[], bool] = lambda: True) -> None:
        """Returns once the process has ended after `retire`."""
        while await self.ended.wait() and not self._retired.is_set():
            was_stable = self._ready_at is not None and time.monotonic() - self._ready_at > _STABLE_S
            self._crashes = 1 if was_stable else self._crashes + 1
            if self.is_in_a_crash_loop and may_give_up():
                raise EngineError(f"gave up after {self._crashes - 1} restarts in a row, because {self.error}")
            wait_s = min(2 ** min(self._crashes, 10) // 4, _LONGEST_WAIT_S)
            self._log.write("error", "supervisor", f"Restarting {self._named}in {wait_s} s, because {self.error}")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._retired.wait(), wait_s)
            if self._retired.is_set():
                return
            self.restarts += 1
            self.launch()

    def retire(self) -> None:
        self._retired.set()

    def kill(self) -> None:
        self.retire()
        if self.process:
            self.process.kill()

    async def close(self) -> None:
        self.kill()
        if self.process:
            await self.ended.wait()

    def launch(self) -> None:
        """Starts it, and does not wait."""
        loop = asyncio.get_running_loop()

        def pass_on(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # late output, after the supervisor's end
                loop.call_soon_threadsafe(self._hear, event)

        self._ready_at = None
        self.ended.clear()
        try:
            self.process = self._spawn(pass_on)
        except (OSError, ConfigError) as error:
            cause = error if isinstance(error, ConfigError) else EngineError(f"the {self.role} cannot start: {error}")
            self._hear(Ended(cause))
        self.set_policy(self._policy)

    def _hear(self, event: Event) -> None:
        match event:
            case Progress(text) if self._progress:
                self._progress(text)
            case Printed(line):
                self._log.write("info", self.role, line)
            case Beat(activity, requests):
                self.activity = activity
                for entry in requests:
                    self._log.write("info", self.role, "request", **entry)
            case Ready(info, addresses):
                self.info, self.addresses, self._ready_at = info, addresses, time.monotonic()
                self.got_ready.set()
                self.on_ready()
                if self.restarts:
                    self._log.write("info", "supervisor", f"The {self.role} is ready again.")
            case Ended(error):
                self.process, self.activity, self.error = None, None, error
                self.ended.set()
