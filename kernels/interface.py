"""The ops that a model is written against, and that every backend provides.

Activations have one row for each token of a flat batch. They are float32 on the CPU's backends, and may be of the
weights' type on a GPU; embeddings and logits are always float32. Weights and caches are opaque: a backend makes them
in its own layout, and only that backend reads them. Every tensor of a batch lies on the backend's device.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tune.kernels.device import Device, Program, Result

Matrix = TypeVar("Matrix")
Cache = TypeVar("Cache")

# With int8 on a CPU, this many consecutive activations share a scale.
INT8_GROUP_SIZE = 64
# A step is padded by fewer tokens than this.
MAX_PADDING = 64


class NoKernel(ValueError):
    """A backend cannot run a model of this shape."""


@dataclass(frozen=True)
class TokenBatch:
    """Where the tokens of a flat batch belong. A request's tokens are adjacent and in order."""

    positions: Tensor  # int32 [tokens]
    table_rows: Tensor  # int32 [tokens], the request's row of block_tables
    block_tables: Tensor  # int32 [requests, blocks of the longest context]
    derived: dict[Hashable, Any] = field(default_factory=dict)  # what a backend works out once for all layers


@dataclass(frozen=True)
class SamplingBatch:
    """How to sample from each row of logits."""

    temperature: Tensor  # float32; 0 is greedy
    min_p: Tensor  # float32; 0 is off
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    noise_keys: Tensor  # int64, from noise.noise_keys


@dataclass(frozen=True)
class SteeringBatch:
    """Changes to some rows of logits. An edit adds its bias, moves the sum down by its divisor (a negative one is
    multiplied) and takes off its penalty. Within a row, no token has two edits."""

    rows: Tensor  # int32 [steered]
    mask_of: Tensor  # int32 [steered]; which of the masks, or -1 for none
    masks: Tensor  # int32 [masks, vocab_size / 32 rounded up]; bit i % 32 of word i // 32 allows token i
    edit_ends: Tensor  # int32 [steered]; the rows' edits lie end to end
    token_ids: Tensor  # int32 [edits]
    edits: Tensor  # float32 [edits, bias divisor penalty]


@dataclass(frozen=True)
class Scores:
    """Column 0 is about the target, and the others are the likeliest tokens in order."""

    token_ids: Tensor  # int32 [scored, 1 + count]
    logprobs: Tensor  # float32 [scored, 1 + count]
    ranks: Tensor  # int32 [scored]; 1 plus the number of tokens that are likelier than the target


@dataclass(frozen=True)
class CacheShape:
    """The size of one layer's KV cache."""

    num_blocks: int
    block_size: int
    kv_heads: int
    head_size: int


class Backend(Protocol[Matrix, Cache]):
    dtype: torch.dtype  # of weights and cache
    activation_dtype: torch.dtype
    device: Device
    description: str
    numerics: str  # backends that agree on this, and on their types, fill a cache with the same bytes

    def matrix(self, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), *, gated: bool = False) -> Matrix:
        """Joins [outputs, inputs] weights along their outputs. A gated matrix takes a gate and an up weight."""

    def vector(self, values: Tensor) -> Tensor:
        """Returns a float32 copy of a small weight or table."""

    def cache(self, shape: CacheShape) -> Cache:
        """Returns an empty cache. On a CPU, its blocks take no resident memory until they are written."""

    def blocks(self, cache: Cache) -> Tensor:
        """Returns a view of a cache as [block, KV head, ...], for copying."""

    def embed(self, token_ids: Tensor, table: Matrix, first: int = 0) -> Tensor:
        """Returns rows of a matrix that begins with the token `first`, and zeros for a token that it lacks."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns x Wᵀ + b, or silu(gate) * up for a gated matrix."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns x Wᵀ + b in float32."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """Normalises x. Given a residual, adds x to it in place and normalises that sum."""

    def rope_and_cache(self, qkv: Tensor, rope: Tensor, cache: Cache, batch: TokenBatch) -> Tensor:
        """Rotates queries and keys, stores keys and values, and returns the queries. May overwrite qkv.

        A row of `rope` has the cosines and then the sines for one position.
        """

    def attention(self, q: Tensor, cache: Cache, batch: TokenBatch, scale: float) -> Tensor:
        """Attends from each token to the cached tokens of its request, up to and including itself."""

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """Returns x[indices]."""

    def copy(self, x: Tensor) -> Tensor:
        """Returns a copy, also under capture."""

    def steer(self, logits: Tensor, steering: SteeringBatch) -> None:
        """Edits logits in place, and sets those that a mask forbids to minus infinity."""

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        """Returns an int32 token id for each row: Gumbel-max within min-p, top-k, then top-p. Ties stay together.

        A row whose highest logit is not finite gives -1.
        """

    def probabilities(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        """Returns the float32 distribution that `sample` draws from, or zeros where that gives -1."""

    def score(self, logits: Tensor, rows: Tensor, targets: Tensor, count: int) -> Scores:
        """Returns the log-softmax of some rows at a target token each, and at their `count` likeliest tokens."""

    def ladder(self, max_rows: int) -> list[int]:
        """Returns the rising numbers of rows that a captured step should be padded to, if any."""

    def capture(self, step: Program[Result], max_rows: int, ladder: Sequence[int] = ()) -> Program[Result]:
        """Returns a faster equivalent of `step`, which must be straight-line ops on the given number of rows.

        The equivalent may skip the Python in `step`, so inputs must be static buffers. Its result may have spare
        rows, and lasts until its next call. A backend that has a ladder speeds up only the sizes in `ladder`.
        """


Ops = Backend[Any, Any]


class Group(Protocol):
    """The workers that share each layer. All make the same calls, also under capture, and get the same results."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of the ranks' x. May overwrite x."""

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Returns the ranks' x side by side."""


class Alone:
    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x
