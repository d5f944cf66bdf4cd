"""A deployment's embedded KV service. It runs while any replica uses it, through updates and restarts."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator

from tune.engine.kv_transfer.embedded import EmbeddedStore
from tune.engine.runtime.children import KV_STORE
from tune.engine.runtime.wire import Wire
from tune.tuner.deploy.plan.changes import Spec
from tune.tuner.deploy.registry.log import Log
from tune.tuner.deploy.supervisor.restarting import RestartingProcess


class KeptStore:
    def __init__(self, wire: Wire, log: Log) -> None:
        self.keeper: RestartingProcess | None = None
        self._wire, self._log, self._users = wire, log, set[object]()
        self._keeping = set[asyncio.Task[None]]()

    def take(self, user: object, spec: Spec) -> str:
        """Returns its URL at once. Until it has started, connections wait."""
        if not self._users:
            store = EmbeddedStore(self._wire)
            spawn = functools.partial(store.spawn, spec.recipe.engine, spec.surroundings)
            self.keeper, self._url = RestartingProcess(KV_STORE, spawn, spec.recipe.lifecycle, self._log), store.url
            self._keeping.add(task := asyncio.create_task(self._keep(self.keeper, store)))
            task.add_done_callback(self._keeping.discard)
            self.keeper.launch()
        self._users.add(user)
        return self._url

    def give_back(self, user: object) -> None:
        self._users.discard(user)
        if self.keeper and not self._users:
            self.keeper.kill()
            self.keeper = None

    @contextlib.contextmanager
    def bridged(self) -> Iterator[None]:
        """If it runs, it outlasts a time without replicas."""
        self._users.update([self] if self._users else [])
        try:
            yield
        finally:
            self.give_back(self)

    async def closed(self) -> None:
        """Once all have given it back."""
        await asyncio.gather(*self._keeping)

    async def _keep(self, keeper: RestartingProcess, store: EmbeddedStore) -> None:
        try:
            await keeper.keep(may_give_up=lambda: False)
        finally:
            store.close()
