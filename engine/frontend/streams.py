"""Generations over a core in another process: what AsyncLLM and the server share."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from tune.engine.config import EngineConfig
from tune.engine.errors import EngineError
from tune.engine.frontend.core_client import CoreClient
from tune.engine.frontend.generation import Generation, generation_id
from tune.engine.frontend.intake import Intake
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.protocol import NewTokens, Order, ResetPrefixCache

_STOPPED = "the engine has stopped"


class _Inbox:
    """The generations that have changed, each once however often it has."""

    def __init__(self) -> None:
        self._changed: dict[Generation, None] = {}
        self._filled = asyncio.Event()

    def put(self, generation: Generation) -> None:
        self._changed[generation] = None
        self._filled.set()

    async def get(self) -> Generation:
        while not self._changed:
            self._filled.clear()
            await self._filled.wait()
        del self._changed[generation := next(iter(self._changed))]
        return generation


class Frontend:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, core_address: str) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._open: dict[str, tuple[Generation, _Inbox]] = {}
        self._client = CoreClient(core_address, self._deliver, self._fail_all)
        self.info = self._client.info
        self.intake = Intake(config, self.info, tokenizer)

    @property
    def alive(self) -> bool:
        return self._client.alive

    async def run(self, generations: Sequence[Generation]) -> AsyncGenerator[Generation, None]:
        """Yields a generation whenever it has changed, so a slow reader gets larger pieces. Closing it aborts."""
        if not self.alive:
            raise EngineError(_STOPPED)
        inbox, unfinished = _Inbox(), len(generations)
        try:
            for generation in generations:
                self._open[generation.id] = (generation, inbox)
                self._send(generation.start())
            while unfinished:
                generation = await inbox.get()
                if generation.error:
                    raise generation.error
                unfinished -= generation.finished
                yield generation
        finally:
            for generation in generations:
                self.abort(generation)

    def abort(self, generation: Generation) -> None:
        if entry := self._open.pop(generation.id, None):
            orders = generation.end("abort")
            entry[1].put(generation)
            if self.alive:
                self._send(orders)

    def reset_prefix_cache(self) -> None:
        self._send([ResetPrefixCache()])

    def close(self) -> None:
        self._client.close()
        self._fail_all()

    def _send(self, orders: list[Order]) -> None:
        for order in orders:
            self._client.send(order)

    def _deliver(self, batch: list[NewTokens]) -> None:
        for new in batch:
            if entry := self._open.get(generation_id(new.request_id)):  # or else it was aborted meanwhile
                generation, inbox = entry
                self._send(generation.push(new))
                if generation.finished:
                    del self._open[generation.id]
                inbox.put(generation)

    def _fail_all(self) -> None:
        while self._open:
            generation, inbox = self._open.popitem()[1]
            generation.error = EngineError(_STOPPED)
            inbox.put(generation)
