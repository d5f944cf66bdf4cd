"""Starts a deployment, and follows signals and the control socket until it is told to stop."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import Coroutine

import msgspec

from tune.engine.config.knobs import parse_duration_s
from tune.engine.errors import ConfigError, EngineError, Failure
from tune.engine.runtime.children import make_socket_folder
from tune.tuner.deploy.plan.changes import Spec
from tune.tuner.deploy.registry import control
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.registry.control import Apply, Change, Describe, Done, Reply, Said, Scale, State, Wanted
from tune.tuner.deploy.registry.log import Log
from tune.tuner.deploy.supervisor.autoscale_loop import Scaling
from tune.tuner.deploy.supervisor.instance import Instance, OwnInstance
from tune.tuner.deploy.supervisor.launchers import RecipeLauncher, open_launcher
from tune.tuner.deploy.supervisor.succession import Succession, Tell
from tune.tuner.deploy.supervisor.update import Update


def supervise(wanted: Wanted, tell: Tell, *, prints_log: bool) -> None:
    """`tell` hears how the start goes. Returns after a stop, and raises if the deployment fails."""
    spec = Spec.of(wanted)
    with contextlib.ExitStack() as stack:
        claim = stack.enter_context(contextlib.closing(registry.Claim(spec.recipe.name)))
        log = stack.enter_context(contextlib.closing(Log(spec.recipe.name, spec.recipe.logs)))
        stack.callback(shutil.rmtree, folder := make_socket_folder(), ignore_errors=True)

        def note(text: str) -> None:
            log.write("info", "cluster", text)
            if not supervisor.is_past_its_start:
                tell(Said(text))

        supervisor = Supervisor(claim, log)
        launcher = stack.enter_context(contextlib.closing(open_launcher(spec, folder, note)))
        asyncio.run(supervisor.run(spec, launcher, tell, prints_log))


class Supervisor:
    _instances: Succession

    def __init__(self, claim: registry.Claim, log: Log) -> None:
        self._claim, self._log, self.is_past_its_start = claim, log, False
        self._changing: asyncio.Task[None] | None = None  # the first start, or an update
        self._scaling: asyncio.Task[None] | None = None  # in between
        self._ending = asyncio.Event()
        self._failure: BaseException | None = None

    @property
    def _spec(self) -> Spec:
        return self._instances.current.spec

    async def run(self, spec: Spec, launcher: RecipeLauncher, tell: Tell, prints_log: bool) -> None:
        self._instances = instances = Succession(spec, launcher, self._claim, self._log, self._on_loss)
        hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # as under nohup
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, *hangup):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        path = control.socket_path(launcher.wire.folder)
        server = await asyncio.start_unix_server(self._answer, path, limit=control.MAX_LINE_BYTES)
        os.chmod(path, 0o600)
        instances.publish()
        self._change(self._begin(tell, prints_log))
        await self._ending.wait()
        assert self._changing
        self._changing.cancel()
        instances.drain_all(parse_duration_s(self._spec.recipe.lifecycle.grace_period))
        await self._stop_scaling()
        await asyncio.wait([self._changing, *instances.serving.values()])
        await instances.store.closed()
        server.close()
        if self._failure:
            self._report_failure(self._failure)
        self._log.write("info", "supervisor", "Stopped.")

    async def _begin(self, tell: Tell, prints_log: bool) -> None:
        try:
            await self._instances.start(self._instances.current, tell)
        except Exception as error:
            return self._fail(error)
        self.is_past_its_start = True
        tell(Done(self._instances.status("ready")))
        return self._log.print_too() if prints_log else None

    def _change(self, change: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._changing = asyncio.create_task(change)
        self._changing.add_done_callback(lambda _: self._start_scaling())
        return self._changing

    def _start_scaling(self) -> None:
        if not isinstance(current := self._instances.current, OwnInstance) or self._ending.is_set():
            return
        current.fleet.forget_inherited_sizes()
        if current.spec.recipe.autoscales and (not self._scaling or self._scaling.done()):
            self._scaling = asyncio.create_task(Scaling(current, self._log).run())

    async def _stop_scaling(self) -> None:
        if self._scaling:
            self._scaling.cancel()
            await asyncio.wait([self._scaling])

    # The control socket

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def tell(reply: Reply) -> None:
            if not writer.is_closing():  # an update goes on without the command that asked for it
                writer.write(control.line_of(reply))

        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            try:
                match msgspec.json.decode(await reader.readline(), type=control.Request):
                    case Describe(wanted):
                        change = self._instances.change_to(Spec.of(wanted, self._spec)) if wanted else None
                        tell(Done(self._instances.status(self._state()), change))
                    case Apply() as request:
                        await self._update(request, tell)
                    case Scale(sizes, cache_bytes):
                        await self._update(Apply(self._spec.scaled(sizes, cache_bytes)), tell)
            except (ValueError, EngineError) as error:
                known = error if isinstance(error, ConfigError | EngineError) else ConfigError(f"bad request: {error}")
                tell(Failure(Failure.of(known).kind, self._log.redacted(str(known))))
            await writer.drain()

    async def _update(self, request: Apply, tell: Tell) -> None:
        if (state := self._state()) in control.BUSY:
            raise EngineError(f"{self._spec.recipe.name} is {state}; try again once that is done")
        try:
            await self._change(self._apply(request, tell))
        except asyncio.CancelledError:
            raise EngineError(f"{self._spec.recipe.name} was stopped before the update was done") from None
        except (ConfigError, EngineError) as error:
            self._log.write("error", "supervisor", f"The update failed: {error}")
            raise

    async def _apply(self, request: Apply, tell: Tell) -> None:
        change = self._instances.change_to(spec := Spec.of(request.wanted, self._spec))
        if request.recreate:
            change = Change("recreate", change.lines)
        elif change.action == "recreate":
            raise ConfigError("the old and the new server cannot share the port; add --recreate to stop the old first")
        if change.action != "none":
            await self._stop_scaling()
        await Update(self._instances, tell, self._fail).run(spec, change)
        tell(Done(self._instances.status("ready"), change))

    def _state(self) -> State:
        if self._ending.is_set():
            return "stopping"
        if not self.is_past_its_start:
            return "starting"
        if self._changing and not self._changing.done():
            return "updating"
        current = self._instances.current
        is_whole = all(pool.ready_replicas >= pool.replicas for pool in current.pools)
        return "ready" if is_whole and current.can_serve else "restarting"

    # The end

    def _on_signal(self, number: int) -> None:
        """SIGQUIT or a second Ctrl-C skips the grace period."""
        if number == signal.SIGQUIT or (number == signal.SIGINT and self._ending.is_set()):
            self._instances.drain_all(0)
        elif not self._ending.is_set():
            grace = self._spec.recipe.lifecycle.grace_period
            hint = " Ctrl-C again stops at once." * (number == signal.SIGINT)
            self._log.write("info", "supervisor", f"Stopping. Requests have {grace} to finish.{hint}")
        self._ending.set()

    async def _on_loss(self, instance: Instance, error: Exception) -> None:
        if self._changing:  # an update may yet bring a recipe that works
            await asyncio.wait([self._changing])
        if instance is self._instances.current:
            self._fail(error)
        else:
            self._log.write("error", "supervisor", f"On the old engine, it {error}")

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._ending.set()

    def _report_failure(self, error: BaseException) -> None:
        cause = self._log.redacted(str(error))
        self._log.write("error", "supervisor", cause)
        if self.is_past_its_start:
            registry.note_failure(self._spec.recipe.name, cause)
        raise type(error)(cause) if isinstance(error, ConfigError | EngineError) else error
