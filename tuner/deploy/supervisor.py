"""Makes a deployment what its recipe says, and keeps it so until it is told to stop."""

import asyncio
import contextlib
import functools
import itertools
import os
import shutil
import signal
import socket
from collections.abc import Callable, Coroutine

import msgspec

from tune.engine.children import make_socket_folder
from tune.engine.errors import ConfigError, EngineError, Failure
from tune.engine.knobs import parse_duration_s
from tune.engine.lifeline import Drain
from tune.tuner.deploy import changes, control, registry
from tune.tuner.deploy.changes import Spec
from tune.tuner.deploy.control import Apply, Change, Describe, Done, Reply, Said, Scale, State, Status, Wanted
from tune.tuner.deploy.fleet import Grounds
from tune.tuner.deploy.instance import ExternalInstance, Instance, OwnInstance, processes_of
from tune.tuner.deploy.kept_store import KeptStore
from tune.tuner.deploy.launchers import RecipeLauncher, open_launcher
from tune.tuner.deploy.listener import listen
from tune.tuner.deploy.log import Log
from tune.tuner.deploy.scaling import Scaling

# In an update, an idle connection is closed only after httpx and the openai client have given it up themselves.
# Closing it sooner could meet a request on its way.
_LINGER_S = 6.0

_ENDINGS = ("The old engine is finishing its requests.", "The old server gets SIGTERM.")

Tell = Callable[[Reply], None]


def supervise(wanted: Wanted, tell: Tell, *, prints_log: bool) -> None:
    """`tell` hears how the start goes. Returns after a stop, and raises if the deployment fails."""
    spec = Spec.of(wanted)
    with contextlib.ExitStack() as stack:
        claim = stack.enter_context(contextlib.closing(registry.Claim(spec.recipe.name)))
        log = stack.enter_context(contextlib.closing(Log(spec.recipe.name, spec.recipe.logs)))
        stack.callback(shutil.rmtree, folder := make_socket_folder(), ignore_errors=True)

        def note(text: str) -> None:
            log.write("info", "cluster", text)
            if not supervisor.has_started:
                tell(Said(text))

        supervisor = Supervisor(claim, log)
        launcher = stack.enter_context(contextlib.closing(open_launcher(spec, folder, note)))
        asyncio.run(supervisor.run(spec, launcher, tell, prints_log))


class Supervisor:
    _current: Instance

    def __init__(self, claim: registry.Claim, log: Log) -> None:
        self._claim, self._log = claim, log
        self._serving: dict[Instance, asyncio.Task[None]] = {}  # the current instance, and those that drain
        self._starting: Instance | None = None
        self._changing: asyncio.Task[None] | None = None  # the first start, or an update
        self._scaling: asyncio.Task[None] | None = None  # in between
        self._numbers, self._earlier_restarts, self.has_started = itertools.count(1), 0, False
        self._ending = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self, spec: Spec, launcher: RecipeLauncher, tell: Tell, prints_log: bool) -> None:
        self._launcher, self._socket_folder = launcher, launcher.wire.folder
        self._grounds = Grounds(launcher, KeptStore(launcher.wire, self._log), self._log)
        self._current = self._instance(spec, listen(spec.recipe.server))
        hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # as under nohup
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, *hangup):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        path = control.socket_path(self._socket_folder)
        server = await asyncio.start_unix_server(self._answer, path, limit=control.MAX_LINE_BYTES)
        os.chmod(path, 0o600)
        self._publish()
        self._change(self._begin(tell, prints_log))
        await self._ending.wait()
        assert self._changing
        self._changing.cancel()
        self._drain_all(parse_duration_s(self._current.spec.recipe.lifecycle.grace_period))
        await self._stop_scaling()
        await asyncio.wait([self._changing, *self._serving.values()])
        await self._grounds.store.closed()
        server.close()
        if self._failure:
            self._report_failure(self._failure)
        self._log.write("info", "supervisor", "Stopped.")

    async def _begin(self, tell: Tell, prints_log: bool) -> None:
        try:
            await self._start(self._current, tell)
        except Exception as error:
            return self._fail(error)
        tell(Done(self._status("ready")))
        return self._log.print_too() if prints_log else None

    def _change(self, change: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._changing = asyncio.create_task(change)
        self._changing.add_done_callback(lambda _: self._start_scaling())
        return self._changing

    def _start_scaling(self) -> None:
        if not isinstance(current := self._current, OwnInstance) or self._ending.is_set():
            return
        current.fleet.inherited = {}
        if current.spec.recipe.autoscales and (not self._scaling or self._scaling.done()):
            self._scaling = asyncio.create_task(Scaling(current, self._log).run())

    async def _stop_scaling(self) -> None:
        if self._scaling:
            self._scaling.cancel()
            await asyncio.wait([self._scaling])

    # Updates

    async def _apply(self, request: Apply, tell: Tell) -> None:
        spec = Spec.of(request.wanted, self._current.spec)
        change = self._compare(spec)
        if change.action == "recreate" and not request.recreate:
            raise ConfigError("the old and the new server cannot share the port; add --recreate to stop the old first")
        if change.lines or request.recreate:
            await self._stop_scaling()
        for line in change.lines:
            self._say(tell, line)
        if request.recreate:
            await self._recreate(spec, tell)
        elif change.action == "roll":
            await self._roll_or_undo(spec, tell)
        elif change.action == "replace":
            await self._replace(spec, tell)
        else:
            await self._current.recover()
            await self._current.adjust(spec)
            self._settle_in(tell if change.lines else lambda _: None)
        tell(Done(self._status("ready"), Change("recreate", change.lines) if request.recreate else change))

    async def _replace(self, spec: Spec, tell: Tell) -> None:
        old = self._current
        try:
            await self._start(self._instance(spec, self._shared_listener(spec) or listen(spec.recipe.server)), tell)
        except (ConfigError, EngineError) as error:
            raise type(error)(f"{error}\nThe old engine keeps serving.") from error
        self._switch_from(old, tell)
        if old in self._serving:
            await asyncio.wait([self._serving[old]], timeout=_LINGER_S + 1)

    async def _roll_or_undo(self, spec: Spec, tell: Tell) -> None:
        before = self._current.spec
        try:
            await self._roll(spec, tell)
        except (ConfigError, EngineError) as error:
            self._say(tell, "A new replica did not start, so the update is undone.", is_warning=True)
            try:
                await self._roll(before, tell, insists=True)
            except (ConfigError, EngineError) as again:
                raise type(error)(f"{error}\nThe update could not be undone: {again}") from error
            raise type(error)(f"{error}\nThe old recipe keeps serving.") from error

    async def _roll(self, spec: Spec, tell: Tell, insists: bool = False) -> None:
        """Replaces one replica at a time."""
        if not changes.keeps_api_servers(self._current.spec, spec):
            await self._hand_over(spec, tell)
        current = self._current
        assert isinstance(current, OwnInstance)
        await current.roll(spec, functools.partial(self._say, tell), insists)
        self._settle_in(tell)
        await current.fleet.drained(timeout_s=_LINGER_S + 1)

    async def _hand_over(self, spec: Spec, tell: Tell) -> None:
        """Moves up to half of the replicas to new API servers. Then those take over, and the old ones drain."""
        old, new = self._current, self._instance(spec, self._shared_listener(spec) or listen(spec.recipe.server))
        assert isinstance(old, OwnInstance) and isinstance(new, OwnInstance)
        self._starting = new
        try:
            for slot in old.fleet.half_to_hand_over(spec):
                self._say(tell, f"Replacing replica {slot}" if slot in old.fleet.slots else f"Adding replica {slot}")
                if slot in old.fleet.slots:
                    old.fleet.drain(slot, spec)
                await old.fleet.drained(slot)
                await new.fleet.add(slot, "decode", spec, functools.partial(self._say, tell))
        except BaseException:
            self._starting = None
            await new.close()
            raise
        await self._start(new, tell, "Starting the new API server")
        self._switch_from(old, tell)
        await old.closed.wait()

    def _switch_from(self, old: Instance, tell: Tell) -> None:
        self._say(tell, f"Switched. {_ENDINGS[bool(old.spec.recipe.external)]}")
        old.drain(Drain(parse_duration_s(self._current.spec.recipe.lifecycle.drain_timeout), _LINGER_S))

    async def _recreate(self, spec: Spec, tell: Tell) -> None:
        """Where the socket can stay open, new connections wait in its backlog."""
        old = self._current
        with self._shared_listener(spec) or contextlib.nullcontext() as kept, self._grounds.store.bridged():
            self._say(tell, "Stopping the old engine")
            self._drain_all(parse_duration_s(old.spec.recipe.lifecycle.grace_period), _LINGER_S)
            await asyncio.gather(*(instance.closed.wait() for instance in self._serving))
            try:
                await self._start(self._instance(spec, kept.dup() if kept else listen(spec.recipe.server)), tell)
            except (ConfigError, EngineError) as error:
                self._say(tell, "The new engine did not start, so the old one starts again.", is_warning=True)
                try:
                    address = old.spec.recipe.server.model_copy(update={"port": old.port})
                    await self._start(self._instance(old.spec, kept.dup() if kept else listen(address)), tell)
                except (ConfigError, EngineError) as again:
                    self._fail(again)
                    raise type(error)(f"{error}\nThe old recipe did not start again either: {again}") from error
                raise type(error)(f"{error}\nThe old recipe is serving again.") from error

    def _compare(self, spec: Spec) -> Change:
        current = self._current
        return changes.compare(
            current.spec, spec, current.ceilings, current.port, bool(current.info and current.info.gpu)
        )

    def _shared_listener(self, spec: Spec) -> socket.socket | None:
        old = self._current
        can_share = not old.is_draining and changes.can_share_listener(old.spec.recipe, spec.recipe, old.port)
        return old.listener.dup() if can_share else None

    # Instances

    def _instance(self, spec: Spec, listener: socket.socket) -> Instance:
        if spec.recipe.external:
            return ExternalInstance(spec, listener, self._socket_folder, self._log)
        instance = OwnInstance(spec, listener, self._grounds, next(self._numbers))
        instance.fleet.inherited = (
            {pool.role: pool.replicas for pool in self._current.pools} if self.has_started else {}
        )
        return instance

    async def _start(self, instance: Instance, tell: Tell, announcement: str = "Starting the engine") -> None:
        """Once it is ready, it becomes the current one."""
        self._log.hide(instance.spec.api_key)
        self._starting = instance
        try:
            self._say(tell, announcement)
            await instance.start(lambda text: self._say(tell, text))
        finally:
            self._starting = None
        self._earlier_restarts, self._current, self.has_started = self._restarts(), instance, True
        self._serving[instance] = asyncio.create_task(self._serve(instance))
        self._log.write("info", "supervisor", f"Ready at {instance.url}")
        self._settle_in(tell)

    async def _serve(self, instance: Instance) -> None:
        try:
            await instance.serve()
        except Exception as error:
            if self._changing:  # an update may yet bring a recipe that works
                await asyncio.wait([self._changing])
            if instance is self._current:
                self._fail(error)
            else:
                self._log.write("error", "supervisor", f"On the old engine, it {error}")
        finally:
            del self._serving[instance]

    def _settle_in(self, tell: Tell) -> None:
        self._log.hide(self._current.spec.api_key)
        self._launcher.follow(self._current.spec.recipe)
        self._log.configure(self._current.spec.recipe.logs)
        try:
            self._publish()
        except ConfigError as error:  # no reason not to serve
            self._say(tell, f"The deployment's record is out of date: {error}", is_warning=True)
        for warning in self._current.warnings():
            self._say(tell, warning, is_warning=True)

    def _drain_all(self, grace_s: float, linger_s: float = 0.0) -> None:
        for instance in self._serving:
            instance.drain(Drain(grace_s, linger_s))

    # The end

    def _on_signal(self, number: int) -> None:
        """SIGQUIT or a second Ctrl-C skips the grace period."""
        if number == signal.SIGQUIT or (number == signal.SIGINT and self._ending.is_set()):
            self._drain_all(0)
        elif not self._ending.is_set():
            grace = self._current.spec.recipe.lifecycle.grace_period
            hint = " Ctrl-C again stops at once." * (number == signal.SIGINT)
            self._log.write("info", "supervisor", f"Stopping. Requests have {grace} to finish.{hint}")
        self._ending.set()

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._ending.set()

    def _report_failure(self, error: BaseException) -> None:
        cause = self._log.redacted(str(error))
        self._log.write("error", "supervisor", cause)
        if self.has_started:
            registry.note_failure(self._current.spec.recipe.name, cause)
        raise type(error)(cause) if isinstance(error, ConfigError | EngineError) else error

    # Telling others

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def tell(reply: Reply) -> None:
            if not writer.is_closing():  # an update goes on without the command that asked for it
                writer.write(control.line_of(reply))

        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            try:
                match msgspec.json.decode(await reader.readline(), type=control.Request):
                    case Describe(wanted):
                        change = self._compare(Spec.of(wanted, self._current.spec)) if wanted else None
                        tell(Done(self._status(), change))
                    case Apply() as request:
                        await self._update(request, tell)
                    case Scale(sizes, cache_bytes):
                        await self._update(Apply(self._current.spec.scaled(sizes, cache_bytes)), tell)
            except (ValueError, EngineError) as error:
                known = error if isinstance(error, ConfigError | EngineError) else ConfigError(f"bad request: {error}")
                tell(Failure(Failure.of(known).kind, self._log.redacted(str(known))))
            await writer.drain()

    async def _update(self, request: Apply, tell: Tell) -> None:
        if (state := self._state()) in control.BUSY:
            raise EngineError(f"{self._current.spec.recipe.name} is {state}; try again once that is done")
        try:
            await self._change(self._apply(request, tell))
        except asyncio.CancelledError:
            raise EngineError(f"{self._current.spec.recipe.name} was stopped before the update was done") from None
        except (ConfigError, EngineError) as error:
            self._log.write("error", "supervisor", f"The update failed: {error}")
            raise

    def _say(self, tell: Tell, text: str, is_warning: bool = False) -> None:
        self._log.write("warning" if is_warning else "info", "supervisor", text)
        tell(Said(self._log.redacted(text), is_warning))

    def _publish(self) -> None:
        current = self._current
        grace_s = parse_duration_s(current.spec.recipe.lifecycle.grace_period)
        self._claim.publish(
            current.url, current.spec.wanted.recipe_yaml, self._socket_folder, self.has_started, grace_s
        )

    def _restarts(self) -> int:
        return self._earlier_restarts + self._current.restarts

    def _state(self) -> State:
        if self._ending.is_set() or not self.has_started:
            return "stopping" if self._ending.is_set() else "starting"
        if self._changing and not self._changing.done():
            return "updating"
        is_whole = all(pool.ready_replicas >= pool.replicas for pool in self._current.pools)
        return "ready" if is_whole and self._current.can_serve else "restarting"

    def _status(self, state: State | None = None) -> Status:
        current, recipe = self._current, self._current.spec.recipe
        instances = [*self._serving, *filter(None, [self._starting])]
        processes = [process for instance in instances for process in instance.processes]
        processes += processes_of(store, False) if (store := self._grounds.store.keeper) else []
        about = (recipe.name, current.url, recipe.model.name, state or self._state(), self._restarts(), processes)
        pools = current.pools
        replicas = (sum(pool.replicas for pool in pools), sum(pool.ready_replicas for pool in pools))
        shown = pools if recipe.connector or recipe.autoscales else []
        activity = next((front.activity for front in current.fronts if front.activity), None)
        return Status(*about, activity, current.info, recipe.variables, *replicas, current.spec.wanted.cwd, shown)
