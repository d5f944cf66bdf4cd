"""Runs generations on cores in other processes. AsyncLLM and the HTTP server share it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import EngineError
from tune.engine.frontend.inputs.processor import InputProcessor
from tune.engine.frontend.outputs.generation import Generation, generation_id
from tune.engine.frontend.routing.load_balancing_client import LoadBalancingClient
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import CoreRequest, EngineInfo, NewRequest, NewTokens, ResetPrefixCache
from tune.engine.runtime.wire import Wire

OnTokens = Callable[[Generation, NewTokens], None]


class _ChangeQueue:
    """A queue of the generations that have changed. It holds each once, however often it has changed."""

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
        generation = next(iter(self._changed))
        del self._changed[generation]
        return generation


@dataclass
class _RunningGeneration:
    """An unfinished generation, and whom to tell when it changes."""

    generation: Generation
    changes: _ChangeQueue
    on_tokens: OnTokens | None


class AsyncFrontend:
    """The input processor and the connections to the cores, for code on an event loop.

    `run` sends generations' requests through `cores`, which calls `handle_tokens` with what comes back.
    `waits_for_replacement` and `check_startup` are those of LoadBalancingClient.
    """

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer,
        wire: Wire,
        coordinator_name: str,
        *,
        waits_for_replacement: bool = False,
        check_startup: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self._close_reason = "the engine has stopped"
        self._running: dict[str, _RunningGeneration] = {}
        self.cores = LoadBalancingClient(
            wire, coordinator_name, self, waits_for_replacement=waits_for_replacement, check_startup=check_startup
        )
        self.configure(config)

    @property
    def info(self) -> EngineInfo:
        return self.cores.info

    @property
    def input_processor(self) -> InputProcessor:
        """One for the limits of the present replicas, which an update may change."""
        if self._input_processor.info != self.info:
            self.configure(self.config)
        return self._input_processor

    def configure(self, config: EngineConfig) -> None:
        self._input_processor = InputProcessor(config, self.info, self.tokenizer)
        self.config = config
        self.cores.router.follows_prefixes = config.cache.prefix_caching

    async def run(
        self, generations: Sequence[Generation], on_tokens: OnTokens | None = None, arrived_at: float | None = None
    ) -> AsyncGenerator[Generation, None]:
        """Yields a generation whenever it has changed, so a slow reader gets larger pieces. Closing it aborts.

        Their deadlines count from `arrived_at` on time.monotonic's clock, or else from now.
        """
        if self.cores.closed:
            raise EngineError(self._close_reason)
        changes = _ChangeQueue()
        unfinished = len(generations)
        try:
            for generation in generations:
                self._running[generation.id] = _RunningGeneration(generation, changes, on_tokens)
                first_requests = generation.start()
                for request in first_requests:
                    if isinstance(request, NewRequest):
                        request.arrived_at = arrived_at or time.monotonic()
                self._send(first_requests)
            while unfinished:
                generation = await changes.get()
                if generation.error:
                    raise generation.error
                if generation.finished:
                    unfinished -= 1
                yield generation
        finally:
            for generation in generations:
                self.abort(generation)

    def abort(self, generation: Generation, error: EngineError | None = None) -> None:
        if entry := self._running.pop(generation.id, None):
            generation.error = error
            self._send(generation.end("error" if error else "abort"))
            entry.changes.put(generation)

    def reset_prefix_cache(self) -> None:
        self._send([ResetPrefixCache()])

    def close(self, reason: str | None = None) -> None:
        """Fails all unfinished generations, and any later ones."""
        self._close_reason = reason or self._close_reason
        self.cores.close()
        for entry in list(self._running.values()):
            self.abort(entry.generation, EngineError(self._close_reason))

    def handle_tokens(self, batch: list[NewTokens]) -> None:
        for new in batch:
            if entry := self._running.get(generation_id(new.request_id)):  # or else it was aborted meanwhile
                generation = entry.generation
                self._send(generation.push(new))
                if entry.on_tokens and new.retry_after_s is None:
                    entry.on_tokens(generation, new)
                if generation.finished:
                    del self._running[generation.id]
                entry.changes.put(generation)

    def handle_lost_request(self, request_id: str) -> None:
        if entry := self._running.get(generation_id(request_id)):
            self.abort(entry.generation, EngineError("the engine was lost twice while it had this request"))

    def _send(self, messages: list[CoreRequest]) -> None:
        for message in messages:
            self.cores.send(message)
