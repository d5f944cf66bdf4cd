"""Streaming generation over cores in their own processes."""

import asyncio
import os
import warnings
import weakref
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.adapters import Adapters, LoRARequest
from tune.engine.frontend.inputs.processor import Prompt
from tune.engine.frontend.outputs.embedding import PoolingParams
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.frontend.outputs.results import EmbeddingRequestOutput, RequestOutput
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.streams import Frontend
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.launch.local_engine import LocalEngine
from tune.engine.models.drafts.files import fetch


class AsyncLLM:
    """Takes the arguments of LLM, and returns when the model has loaded."""

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **knobs: Any) -> None:
        self.config = EngineConfig.of(model, knobs)
        folder = fetch(self.config)
        self._adapters = Adapters(self.config, folder)
        family = self._family = LocalEngine(self.config, folder)
        self._stop_core = weakref.finalize(self, family.stop)
        try:
            family.start_replicas()
            tokenizer = Tokenizer(self.config.model, folder)
            family.wait_until_ready(progress=lambda _: None)
            self._frontend = Frontend(self.config, tokenizer, family.wire, family.coordinator.name, check=family.check)
        except BaseException:
            self._stop_core()
            raise
        self.info = self._frontend.info
        self._running: dict[str, Generation] = {}
        for note in (*self.info.notes, *self._adapters.notes):
            warnings.warn(note, stacklevel=2)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int | None = None,
        lora_request: str | LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the whole output so far, each time it grows. Closing or cancelling it aborts the request."""
        params = (sampling_params or SamplingParams()).changed(priority=priority)
        intake, find = self._frontend.intake, self._adapters.find
        generation = await asyncio.to_thread(lambda: intake.prepare(prompt, params, adapter=find(lora_request)))
        request_id = request_id or generation.id
        if request_id in self._running:
            raise RequestError("request_id", f"{request_id!r} is already running")
        self._running[request_id] = generation
        try:
            async with aclosing(self._frontend.run([generation])) as changes:
                async for _ in changes:
                    yield generation.output(request_id)
        finally:
            del self._running[request_id]

    async def embed(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        *,
        lora_request: str | LoRARequest | None = None,
    ) -> EmbeddingRequestOutput:
        intake, params, find = self._frontend.intake, pooling_params or PoolingParams(), self._adapters.find
        embedding = await asyncio.to_thread(lambda: intake.prepare_embedding(prompt, params, find(lora_request)))
        async for _ in self._frontend.run([embedding]):
            pass
        return embedding.embedded(embedding.id)

    async def abort(self, request_id: str) -> None:
        """Ends a request with the finish reason "abort". An id that is not running is ignored."""
        if generation := self._running.get(request_id):
            self._frontend.abort(generation)

    async def reset_prefix_cache(self) -> None:
        self._frontend.reset_prefix_cache()

    def shutdown(self) -> None:
        self._frontend.close()
        self._stop_core()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
