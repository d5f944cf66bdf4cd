"""A deployment's instances: the current one, those before it that still drain, and the next one while it starts."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable

from tune.engine.config.knobs import parse_duration_s
from tune.engine.errors import ConfigError
from tune.engine.runtime.messages import Drain
from tune.tuner.deploy.plan import changes
from tune.tuner.deploy.plan.changes import Spec
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.registry.control import Change, Reply, Said, State, Status
from tune.tuner.deploy.registry.listener import listen
from tune.tuner.deploy.registry.log import Log
from tune.tuner.deploy.supervisor.embedded_store import KeptStore
from tune.tuner.deploy.supervisor.fleet import Grounds
from tune.tuner.deploy.supervisor.instance import ExternalInstance, Instance, OwnInstance, processes_of
from tune.tuner.deploy.supervisor.launchers import RecipeLauncher

Tell = Callable[[Reply], None]


class Succession:
    """`on_loss` hears of an instance that has given up."""

    def __init__(
        self,
        spec: Spec,
        launcher: RecipeLauncher,
        claim: registry.Claim,
        log: Log,
        on_loss: Callable[[Instance, Exception], Awaitable[None]],
    ) -> None:
        self._launcher, self._claim, self._log, self._on_loss = launcher, claim, log, on_loss
        self._numbers, self._earlier_restarts, self.has_started = itertools.count(1), 0, False
        self.store = KeptStore(launcher.wire, log)
        self.serving: dict[Instance, asyncio.Task[None]] = {}  # the current one, and those that drain
        self.starting: Instance | None = None
        self.current: Instance = self.make(spec, listen(spec.recipe.server))

    def make(self, spec: Spec, listener: socket.socket) -> Instance:
        """Its pools start as large as the current ones."""
        if spec.recipe.external:
            return ExternalInstance(spec, listener, self._launcher.wire.folder, self._log)
        sizes = {pool.role: pool.replicas for pool in self.current.pools} if self.has_started else {}
        return OwnInstance(spec, listener, Grounds(self._launcher, self.store, self._log), next(self._numbers), sizes)

    async def start(self, instance: Instance, tell: Tell, announcement: str = "Starting the engine") -> None:
        """Once it is ready, it becomes the current one."""
        self._log.hide(instance.spec.api_key)
        self.starting = instance
        try:
            self.say(tell, announcement)
            await instance.start(lambda text: self.say(tell, text))
        finally:
            self.starting = None
        self._earlier_restarts += self.current.restarts
        self.current, self.has_started = instance, True
        self.serving[instance] = asyncio.create_task(self._serve(instance))
        self._log.write("info", "supervisor", f"Ready at {instance.url}")
        self.settle_in(tell)

    def settle_in(self, tell: Tell) -> None:
        """Brings the log, the launcher and the record in line with the current recipe."""
        self._log.hide(self.current.spec.api_key)
        self._launcher.follow(self.current.spec.recipe)
        self._log.configure(self.current.spec.recipe.logs)
        try:
            self.publish()
        except ConfigError as error:  # no reason not to serve
            self.say(tell, f"The deployment's record is out of date: {error}", is_warning=True)
        for warning in self.current.warnings():
            self.say(tell, warning, is_warning=True)

    def drain_all(self, grace_s: float, linger_s: float = 0.0) -> None:
        for instance in self.serving:
            instance.drain(Drain(grace_s, linger_s))

    def change_to(self, spec: Spec) -> Change:
        now = self.current
        return changes.compare(now.spec, spec, now.ceilings, now.port, bool(now.info and now.info.gpu))

    def say(self, tell: Tell, text: str, is_warning: bool = False) -> None:
        self._log.write("warning" if is_warning else "info", "supervisor", text)
        tell(Said(self._log.redacted(text), is_warning))

    def publish(self) -> None:
        current, folder = self.current, self._launcher.wire.folder
        grace_s = parse_duration_s(current.spec.recipe.lifecycle.grace_period)
        self._claim.publish(current.url, current.spec.wanted.recipe_yaml, folder, self.has_started, grace_s)

    def status(self, state: State) -> Status:
        current, recipe, pools = self.current, self.current.spec.recipe, self.current.pools
        instances = [*self.serving, *filter(None, [self.starting])]
        processes = [process for instance in instances for process in instance.processes]
        processes += processes_of(self.store.keeper, False) if self.store.keeper else []
        restarts = self._earlier_restarts + current.restarts
        about = (recipe.name, current.url, recipe.model.name, state, restarts, processes)
        replicas = (sum(pool.replicas for pool in pools), sum(pool.ready_replicas for pool in pools))
        shown = pools if recipe.connector or recipe.autoscales else []
        activity = next((front.activity for front in current.fronts if front.activity), None)
        return Status(*about, activity, current.info, recipe.variables, *replicas, current.spec.wanted.cwd, shown)

    async def _serve(self, instance: Instance) -> None:
        try:
            await instance.serve()
        except Exception as error:
            await self._on_loss(instance, error)
        finally:
            del self.serving[instance]
