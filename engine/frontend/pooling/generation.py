"""The frontend's state for one prompt whose answer is a vector."""

import numpy as np
from numpy.typing import NDArray

from tune.engine.errors import EngineError
from tune.engine.frontend.outputs.generation import Generation, ProcessedInput
from tune.engine.frontend.outputs.results import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
)
from tune.engine.frontend.pooling.params import PoolingParams
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import CoreRequest, EngineInfo, NewTokens

Values = NDArray[np.float64]


class PoolingGeneration(Generation):
    """A generation whose one output is a vector, or one for each token, which it cuts to size and activates."""

    vector: NDArray[np.float32]  # [dimensions], or [tokens, dimensions]

    def __init__(
        self, processed: ProcessedInput, tokenizer: Tokenizer, params: PoolingParams, info: EngineInfo
    ) -> None:
        super().__init__(processed, tokenizer)
        self._has_rows = processed.request.embeds_each_token
        self._asked_dimensions = params.dimensions
        self._dimensions = params.dimensions or info.pooling.dimensions or info.width
        self._activate = _ACTIVATIONS[_activation_of(params, info)]

    @property
    def result_bytes(self) -> int:
        num_vectors = len(self.prompt_token_ids) if self._has_rows else 1
        return 4 * self._dimensions * num_vectors

    def result(self) -> NDArray[np.float32]:
        """Returns the vector, or raises the error that has ended it."""
        if self.error:
            raise self.error
        return self.vector

    def pooled(self, request_id: str) -> PoolingRequestOutput:
        output = PoolingOutput(self.result())
        return PoolingRequestOutput(request_id, output, self.prompt_token_ids, self.num_cached_tokens)

    def embedded(self, request_id: str) -> EmbeddingRequestOutput:
        output = EmbeddingOutput(self.result().tolist())
        return EmbeddingRequestOutput(request_id, output, self.prompt_token_ids, self.num_cached_tokens)

    def classified(self, request_id: str) -> ClassificationRequestOutput:
        output = ClassificationOutput(self.result().tolist())
        return ClassificationRequestOutput(request_id, output, self.prompt_token_ids, self.num_cached_tokens)

    def _on_output(self, index: int, new: NewTokens, first: bool) -> list[CoreRequest]:
        whole = np.frombuffer(new.embedding or b"", np.float32)
        if self._has_rows:
            whole = whole.reshape(len(self.prompt_token_ids), -1)
        values = whole[..., : self._asked_dimensions].astype(np.float64)
        if not np.isfinite(values).all():
            self.error = EngineError("the model's states are not finite; try another model.dtype")
            return self.end("error")
        self.vector = self._activate(values)[..., : self._dimensions].astype(np.float32)
        self._in_core.clear()
        self.choices[0].finish_reason = "stop"
        return []


def _normalised(values: Values) -> Values:
    length: Values = np.sqrt(np.square(values).sum(-1, keepdims=True))
    return values / np.maximum(length, 1e-12)


def _sigmoid(values: Values) -> Values:
    return np.exp(-np.logaddexp(0, -values))


def _softmax(values: Values) -> Values:
    weights: Values = np.exp(values - values.max())
    return weights / float(weights.sum())


def _unchanged(values: Values) -> Values:
    return values


_ACTIVATIONS = {"none": _unchanged, "normalise": _normalised, "sigmoid": _sigmoid, "softmax": _softmax}


def _activation_of(params: PoolingParams, info: EngineInfo) -> str:
    if params.use_activation is False:
        return "none"
    if info.classifier:
        return info.classifier.activation
    return "normalise" if params.use_activation or info.pooling.normalises else "none"
