"""The params and the output of a request for an embedding."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tune.engine.config.knobs import Whole
from tune.engine.errors import EngineError
from tune.engine.frontend.outputs.generation import Generation, ProcessedInput
from tune.engine.frontend.outputs.results import EmbeddingOutput, EmbeddingRequestOutput
from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import CoreRequest, NewTokens, Pooling


class PoolingParams(RequestModel):
    """The settings of an embedding request. docs/models.md explains these names of OpenAI and vLLM."""

    dimensions: Annotated[Whole, Field(ge=1)] | None = None
    truncate_prompt_tokens: Whole | None = None
    add_special_tokens: bool = True
    priority: Whole = 0
    cache_salt: str | None = None


class EmbeddingGeneration(Generation):
    """A generation whose one output is a vector, which it cuts to size and normalises."""

    vector: NDArray[np.float32]

    def __init__(
        self, processed: ProcessedInput, tokenizer: Tokenizer, dimensions: int | None, pooling: Pooling, width: int
    ) -> None:
        super().__init__(processed, tokenizer)
        self._asked_dimensions = dimensions
        self._dimensions = dimensions or pooling.dimensions or width
        self._normalises = pooling.normalises

    @property
    def result_bytes(self) -> int:
        return 4 * self._dimensions

    def embedded(self, request_id: str) -> EmbeddingRequestOutput:
        if self.error:
            raise self.error
        output = EmbeddingOutput(self.vector.tolist())
        return EmbeddingRequestOutput(
            request_id=request_id,
            outputs=output,
            prompt_token_ids=self.prompt_token_ids,
            num_cached_tokens=self.num_cached_tokens,
        )

    def _on_output(self, index: int, new: NewTokens, first: bool) -> list[CoreRequest]:
        vector = np.frombuffer(new.embedding or b"", np.float32)[: self._asked_dimensions].astype(np.float64)
        if not np.isfinite(vector).all():
            self.error = EngineError("the model's states are not finite; try another model.dtype")
            return self.end("error")
        if self._normalises:
            vector /= max(float(np.sqrt(np.square(vector).sum())), 1e-12)
        self.vector = vector[: self._dimensions].astype("<f4")
        self._in_core.clear()
        self.choices[0].finish_reason = "stop"
        return []
