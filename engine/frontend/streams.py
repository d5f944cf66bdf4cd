"""Generations over cores in other processes: what AsyncLLM and the server share."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import EngineError
from tune.engine.frontend.inputs.processor import InputProcessor
from tune.engine.frontend.outputs.generation import Generation, generation_id
from tune.engine.frontend.routing.cores import Cores
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import CoreRequest, EngineInfo, NewTokens, ResetPrefixCache
from tune.engine.runtime.wire import Wire

OnTokens = Callable[[Generation, NewTokens], None]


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


@dataclass
class _Open:
    generation: Generation
    inbox: _Inbox
    on_tokens: OnTokens | None


class Frontend:
    """If it `resumes`, generations wait for the last core's replacement. `check` may end the wait for the first."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer,
        wire: Wire,
        roster_name: str,
        resumes: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.config, self.tokenizer, self.why_closed = config, tokenizer, "the engine has stopped"
        self._open: dict[str, _Open] = {}
        self.cores = Cores(wire, roster_name, self, resumes, check)
        self.configure(config)

    @property
    def info(self) -> EngineInfo:
        return self.cores.info

    @property
    def intake(self) -> InputProcessor:
        if self._intake[0] != self.info:
            self.configure(self.config)
        return self._intake[1]

    def configure(self, config: EngineConfig) -> None:
        self.config, self._intake = config, (self.info, InputProcessor(config, self.info, self.tokenizer))
        self.cores.router.follows_prefixes = config.cache.prefix_caching

    async def run(
        self, generations: Sequence[Generation], on_tokens: OnTokens | None = None
    ) -> AsyncGenerator[Generation, None]:
        """Yields a generation whenever it has changed, so a slow reader gets larger pieces. Closing it aborts."""
        if self.cores.closed:
            raise EngineError(self.why_closed)
        inbox, unfinished = _Inbox(), len(generations)
        try:
            for generation in generations:
                self._open[generation.id] = _Open(generation, inbox, on_tokens)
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

    def abort(self, generation: Generation, error: EngineError | None = None) -> None:
        if entry := self._open.pop(generation.id, None):
            generation.error = error
            self._send(generation.end("error" if error else "abort"))
            entry.inbox.put(generation)

    def reset_prefix_cache(self) -> None:
        self._send([ResetPrefixCache()])

    def close(self, why: str | None = None) -> None:
        self.why_closed = why or self.why_closed
        self.cores.close()
        for entry in list(self._open.values()):
            self.abort(entry.generation, EngineError(self.why_closed))

    def deliver(self, batch: list[NewTokens]) -> None:
        for new in batch:
            if entry := self._open.get(generation_id(new.request_id)):  # or else it was aborted meanwhile
                generation = entry.generation
                self._send(generation.push(new))
                if entry.on_tokens:
                    entry.on_tokens(generation, new)
                if generation.finished:
                    del self._open[generation.id]
                entry.inbox.put(generation)

    def give_up(self, request_id: str) -> None:
        if entry := self._open.get(generation_id(request_id)):
            self.abort(entry.generation, EngineError("the engine was lost twice while it had this request"))

    def _send(self, orders: list[CoreRequest]) -> None:
        for order in orders:
            self.cores.send(order)
