"""Streams of text over a core in another process: what AsyncLLM and the server share."""

import asyncio
from collections.abc import AsyncGenerator

from tune.engine.config import EngineConfig
from tune.engine.errors import EngineError
from tune.engine.frontend.core_client import CoreClient
from tune.engine.frontend.generation import CompletionOutput, Generation
from tune.engine.frontend.intake import Intake
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.protocol import Abort, NewTokens

_STOPPED = "the engine has stopped"


class Frontend:
    """Sends requests to a running core and hands each caller its tokens as text."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, core_address: str) -> None:
        self.config = config
        self._streams: dict[str, tuple[Generation, asyncio.Event]] = {}
        self._client = CoreClient(core_address, self._deliver, self._wake_all)
        self.info = self._client.info
        self.intake = Intake(config, self.info, tokenizer)

    @property
    def alive(self) -> bool:
        return self._client.alive

    async def stream(self, generation: Generation) -> AsyncGenerator[CompletionOutput, None]:
        """Yields what is new whenever there is any, so a slow reader gets larger pieces. Closing it aborts."""
        if not self.alive:
            raise EngineError(_STOPPED)
        changed = asyncio.Event()
        self._streams[generation.request.request_id] = (generation, changed)
        try:
            self._client.send(generation.request)
            while True:
                await changed.wait()
                changed.clear()
                delta = generation.take_delta()
                if delta.token_ids or delta.finish_reason:
                    yield delta
                if delta.finish_reason:
                    return
                if generation.request.request_id not in self._streams and not generation.finish_reason:
                    raise EngineError(_STOPPED)
        finally:
            self.abort(generation)

    def abort(self, generation: Generation) -> None:
        if entry := self._streams.pop(generation.request.request_id, None):
            generation.finish("abort")
            entry[1].set()
            if self.alive:
                self._client.send(Abort(generation.request.request_id))

    def close(self) -> None:
        self._client.close()
        self._wake_all()

    def _deliver(self, batch: list[NewTokens]) -> None:
        for new in batch:
            if entry := self._streams.get(new.request_id):  # or else it was aborted meanwhile
                generation, changed = entry
                if generation.push(new):
                    self._client.send(Abort(new.request_id))
                if generation.finish_reason:
                    del self._streams[new.request_id]
                changed.set()

    def _wake_all(self) -> None:
        while self._streams:
            self._streams.popitem()[1][1].set()
