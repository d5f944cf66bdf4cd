"""Streaming generation over cores in their own processes."""

import asyncio
import os
import warnings
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Self

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.adapters import AdapterResolver, LoRARequest
from tune.engine.frontend.async_frontend import AsyncFrontend
from tune.engine.frontend.inputs.processor import Prompt
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.frontend.outputs.results import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.pooling.generation import PoolingGeneration
from tune.engine.frontend.pooling.pairs import TextPairs
from tune.engine.frontend.pooling.params import PoolingParams, checked
from tune.engine.frontend.pooling.processor import PoolingProcessor
from tune.engine.frontend.pooling.scores import scoring_outputs
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.launch.local_engine import LocalEngine
from tune.engine.models.drafts.files import fetch
from tune.engine.protocol import Adapter


class AsyncLLM:
    """An engine for asyncio programs, which streams outputs from replicas in child processes.

    It takes the arguments of LLM. The constructor returns when the model has loaded.
    """

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **knobs: Any) -> None:
        self.config = EngineConfig.of(model, knobs)
        folder = fetch(self.config)
        self._adapters = AdapterResolver(self.config, folder)
        engine = LocalEngine(self.config, folder)
        self._engine = engine
        self._stop_core = weakref.finalize(self, engine.stop)
        try:
            engine.start_replicas()
            tokenizer = Tokenizer(self.config.model, folder)  # while the weights load
            engine.wait_until_ready(progress=lambda _: None)
            self._frontend = AsyncFrontend(
                self.config, tokenizer, engine.wire, engine.coordinator.name, check_startup=engine.check
            )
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
        processor = self._frontend.input_processor
        generation = await asyncio.to_thread(
            lambda: processor.prepare(prompt, params, self._adapters.find(lora_request))
        )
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
        params = checked(pooling_params)
        (generation,) = await self._pool(
            lambda processor, adapter: processor.prepare_each([prompt], params, adapter, task="embed"), lora_request
        )
        return generation.embedded(generation.id)

    async def classify(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        *,
        lora_request: str | LoRARequest | None = None,
    ) -> ClassificationRequestOutput:
        params = checked(pooling_params)
        (generation,) = await self._pool(
            lambda processor, adapter: processor.prepare_each([prompt], params, adapter, task="classify"), lora_request
        )
        return generation.classified(generation.id)

    async def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        pooling_params: PoolingParams | None = None,
        *,
        lora_request: str | LoRARequest | None = None,
    ) -> list[ScoringRequestOutput]:
        """Returns a score for each document in `data_2`, against the one query in `data_1` or the one at its index."""
        texts = TextPairs.of(data_1, data_2, "data_1", "data_2")
        params = checked(pooling_params)
        generations = await self._pool(
            lambda processor, adapter: processor.prepare_pairs(texts, params, adapter), lora_request
        )
        return scoring_outputs(generations, len(texts.documents))

    async def abort(self, request_id: str) -> None:
        """Ends a request with the finish reason "abort". An id that is not running is ignored."""
        if generation := self._running.get(request_id):
            self._frontend.abort(generation)

    async def reset_prefix_cache(self) -> None:
        self._frontend.reset_prefix_cache()

    def shutdown(self) -> None:
        self._frontend.close()
        self._stop_core()

    async def _pool(
        self,
        prepare: Callable[[PoolingProcessor, Adapter | None], Iterable[PoolingGeneration]],
        lora_request: str | LoRARequest | None,
    ) -> list[PoolingGeneration]:
        """Prepares generations on a thread, and returns them once they have finished."""
        processor = PoolingProcessor(self._frontend.input_processor)
        generations = await asyncio.to_thread(lambda: list(prepare(processor, self._adapters.find(lora_request))))
        async for _ in self._frontend.run(generations):
            pass
        return generations

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
