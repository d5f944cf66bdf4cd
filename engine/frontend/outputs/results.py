"""What LLM and AsyncLLM return, in vLLM's shapes."""

from dataclasses import dataclass

from tune.engine.protocol import FinishReason


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


Logprobs = dict[int, Logprob]  # by token id: the token at a position, then the likeliest ones there


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token or string; None for EOS
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None


@dataclass(frozen=True)
class RequestOutput:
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
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class BeamSearchSequence:
    """Its tokens and text begin with the prompt."""

    tokens: list[int]
    text: str
    cum_logprob: float
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first
