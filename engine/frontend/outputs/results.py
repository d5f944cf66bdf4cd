"""What LLM and AsyncLLM return, in vLLM's shapes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tune.engine.protocol import FinishReason


@dataclass(frozen=True)
class Logprob:
    """A token's log probability at one position, and its rank there, counted from 1."""

    logprob: float
    rank: int | None
    decoded_token: str


Logprobs = dict[int, Logprob]  # by token id: the token at a position, then the likeliest ones there


@dataclass(frozen=True)
class CompletionOutput:
    """One of a prompt's `n` outputs."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token or string; None for EOS
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None


@dataclass(frozen=True)
class RequestOutput:
    """A prompt and all its outputs so far."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    prompt_logprobs: list[Logprobs | None] | None = None  # the first token has none
    error: str | None = None  # why the outputs have the finish reason "error"


@dataclass(frozen=True)
class EmbeddingOutput:
    """A prompt's vector."""

    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    """A prompt and its embedding."""

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class ClassificationOutput:
    """A prompt's probability for each label, in the order of `info.labels`."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(frozen=True)
class ClassificationRequestOutput:
    """A prompt and its classification."""

    request_id: str
    outputs: ClassificationOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class ScoringOutput:
    """How well a document answers a query."""

    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    """A pair of texts and its score."""

    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]  # of both
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class PoolingOutput:
    """A prompt's vector, or one for each of its tokens."""

    data: NDArray[np.float32]


@dataclass(frozen=True)
class PoolingRequestOutput:
    """A prompt and its vectors."""

    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class BeamSearchSequence:
    """One finished beam. Its tokens and its text begin with the prompt."""

    tokens: list[int]
    text: str
    cum_logprob: float
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class BeamSearchOutput:
    """The beams of one prompt."""

    sequences: list[BeamSearchSequence]  # the best first
