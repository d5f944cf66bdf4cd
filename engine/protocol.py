"""The records that pass between frontend, core and workers, and the executor interface."""

from concurrent.futures import Future
from typing import Literal, Protocol

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort"]


class EngineInfo(Struct, frozen=True, tag=True):
    """What the settings came to once the model was loaded."""

    backend: str
    dtype: str
    vocab_size: int
    max_model_len: int
    num_blocks: int
    block_size: int
    cache_bytes: int
    notes: tuple[str, ...] = ()  # what the user should know about those choices


class Sampling(Struct, frozen=True, array_like=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    choice: int = 0


# Frontend to core


class Hello(Struct, tag=True):
    """Asks for the EngineInfo."""


class NewRequest(Struct, tag=True):
    """A request that the frontend has validated."""

    request_id: str
    prompt_token_ids: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0
    cache_salt: str | None = None


class Abort(Struct, tag=True):
    request_id: str


# Core to frontend


class NewTokens(Struct, array_like=True):
    request_id: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    num_cached_tokens: int


# Core to workers


class Chunk(Struct, array_like=True):
    """One request's share of a step: a prefill, part of one, or a decode."""

    row: int  # where the workers keep this request's state
    start: int  # the position of the first token
    token_ids: list[int]
    num_logits: int  # how many of the last tokens to sample after
    first_new_block: int  # where in the block table new_block_ids go
    new_block_ids: list[int]
    sampling: Sampling | None  # sent when the request takes the row


Step = list[Chunk]
Sampled = list[list[int]]  # for each chunk of a step


class Executor(Protocol):
    """Runs steps in the order given."""

    info: EngineInfo
    depth: int  # how many steps may be in flight

    def forward(self, step: Step) -> None:
        """Starts the model on a step."""

    def sample(self, step: Step) -> Future[Sampled]:
        """Draws tokens from the step last given to forward."""
