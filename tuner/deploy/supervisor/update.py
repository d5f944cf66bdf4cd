"""The ways from one recipe to the next, and back if the next does not start."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable

from tune.engine.config.knobs import parse_duration_s
from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.messages import Drain
from tune.tuner.deploy.plan import changes
from tune.tuner.deploy.plan.changes import Spec
from tune.tuner.deploy.registry.control import Change
from tune.tuner.deploy.registry.listener import listen
from tune.tuner.deploy.supervisor.instance import Instance, OwnInstance
from tune.tuner.deploy.supervisor.succession import Succession, Tell

# An idle connection is closed only after httpx and the openai client have given it up themselves.
# Closing it sooner could meet a request on its way.
_LINGER_S = 6.0


class Update:
    """It calls `give_up` if it leaves nothing that serves."""

    def __init__(self, instances: Succession, tell: Tell, give_up: Callable[[Exception], None]) -> None:
        self._instances, self._tell, self._give_up = instances, tell, give_up
        self._say = functools.partial(instances.say, tell)

    async def run(self, spec: Spec, change: Change) -> None:
        for line in change.lines:
            self._say(line)
        match change.action:
            case "recreate":
                await self._recreate(spec)
            case "roll":
                await self._roll_or_undo(spec)
            case "replace":
                await self._replace(spec)
            case "live" | "none":
                await self._instances.current.recover()
                await self._instances.current.adjust(spec)
                self._instances.settle_in(self._tell if change.lines else lambda _: None)

    async def _replace(self, spec: Spec) -> None:
        old = self._instances.current
        try:
            await self._instances.start(self._successor(spec), self._tell)
        except (ConfigError, EngineError) as error:
            raise type(error)(f"{error}\nThe old engine keeps serving.") from error
        self._switch_from(old)
        if serving := self._instances.serving.get(old):
            await asyncio.wait([serving], timeout=_LINGER_S + 1)

    async def _roll_or_undo(self, spec: Spec) -> None:
        before = self._instances.current.spec
        try:
            await self._roll(spec)
        except (ConfigError, EngineError) as error:
            self._say("A new replica did not start, so the update is undone.", is_warning=True)
            try:
                await self._roll(before, insists=True)
            except (ConfigError, EngineError) as again:
                raise type(error)(f"{error}\nThe update could not be undone: {again}") from error
            raise type(error)(f"{error}\nThe old recipe keeps serving.") from error

    async def _roll(self, spec: Spec, insists: bool = False) -> None:
        """Replaces one replica at a time."""
        if not changes.keeps_api_servers(self._instances.current.spec, spec):
            await self._hand_over(spec)
        current = self._instances.current
        assert isinstance(current, OwnInstance)
        await current.roll(spec, self._say, insists)
        self._instances.settle_in(self._tell)
        await current.fleet.drained(timeout_s=_LINGER_S + 1)

    async def _hand_over(self, spec: Spec) -> None:
        """Moves up to half of the replicas to new API servers. Then those take over, and the old ones drain."""
        old, new = self._instances.current, self._successor(spec)
        assert isinstance(old, OwnInstance) and isinstance(new, OwnInstance)
        self._instances.starting = new
        try:
            for slot in old.fleet.half_to_hand_over(spec):
                self._say(f"Replacing replica {slot}" if slot in old.fleet.slots else f"Adding replica {slot}")
                if slot in old.fleet.slots:
                    old.fleet.drain(slot, spec)
                await old.fleet.drained(slot)
                await new.fleet.add(slot, "decode", spec, self._say)
        except BaseException:
            self._instances.starting = None
            await new.close()
            raise
        await self._instances.start(new, self._tell, "Starting the new API server")
        self._switch_from(old)
        await old.closed.wait()

    async def _recreate(self, spec: Spec) -> None:
        """Where the socket can stay open, new connections wait in its backlog."""
        instances, old = self._instances, self._instances.current
        with self._shared_listener(spec) or contextlib.nullcontext() as kept, instances.store.bridged():
            self._say("Stopping the old engine")
            instances.drain_all(parse_duration_s(old.spec.recipe.lifecycle.grace_period), _LINGER_S)
            await asyncio.gather(*(instance.closed.wait() for instance in instances.serving))
            try:
                listener = kept.dup() if kept else listen(spec.recipe.server)
                await instances.start(instances.make(spec, listener), self._tell)
            except (ConfigError, EngineError) as error:
                self._say("The new engine did not start, so the old one starts again.", is_warning=True)
                try:
                    address = old.spec.recipe.server.model_copy(update={"port": old.port})
                    await instances.start(instances.make(old.spec, kept.dup() if kept else listen(address)), self._tell)
                except (ConfigError, EngineError) as again:
                    self._give_up(again)
                    raise type(error)(f"{error}\nThe old recipe did not start again either: {again}") from error
                raise type(error)(f"{error}\nThe old recipe is serving again.") from error

    def _successor(self, spec: Spec) -> Instance:
        return self._instances.make(spec, self._shared_listener(spec) or listen(spec.recipe.server))

    def _shared_listener(self, spec: Spec) -> socket.socket | None:
        old = self._instances.current
        can_share = not old.is_draining and changes.can_share_listener(old.spec.recipe, spec.recipe, old.port)
        return old.listener.dup() if can_share else None

    def _switch_from(self, old: Instance) -> None:
        ending = "server gets SIGTERM" if old.spec.recipe.external else "engine is finishing its requests"
        self._say(f"Switched. The old {ending}.")
        old.drain(Drain(parse_duration_s(self._instances.current.spec.recipe.lifecycle.drain_timeout), _LINGER_S))
