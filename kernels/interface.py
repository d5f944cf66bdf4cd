"""The ops that a model is written against, and that every backend provides.

Activations have one row for each token of a flat batch. They are float32 on the CPU's backends, and may be of the
weights' type on a GPU; embeddings and logits are always float32. Weights and caches are opaque: a backend makes them
in its own layout, and only that backend reads them. Every tensor of a batch lies on the backend's device.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from tune.kernels.device import Device, Program, Result

Matrix = TypeVar("Matrix")
Stack = TypeVar("Stack")
Cache = TypeVar("Cache")
Activation = Literal["silu", "gelu", "gelu_tanh"]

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
    adapter_slots: Tensor | None = None  # int32 [requests]; -1 for none
    padding_row: int = -1
    rope_rows: Tensor | None = None  # int32 [tokens], where a token's row of the rope table is not its position


@dataclass(frozen=True)
class AttentionParams:
    """Which keys a query sees, and what becomes of its scaled scores before the softmax."""

    window: int = 0  # if not 0, only so many, with its own
    cap: float = 0.0  # if not 0, a score s becomes cap * tanh(s / cap)
    slopes: Tensor | None = None  # float32 [heads]; a score falls by this for each position of distance (ALiBi)
    is_causal: bool = True  # or else it sees all of its request, which must be in the batch whole


CAUSAL = AttentionParams()


@dataclass(frozen=True)
class HeadNorm:
    """An RMSNorm of each query and key head."""

    gains: Tensor  # float32 [queries or keys, head size]
    eps: float


@dataclass(frozen=True)
class LowRank:
    """The adapters of a joined matrix, a slot for each, in the weights' type. Beyond a rank lies anything."""

    ends: Tensor  # int32 [parts], among the outputs
    ranks: Tensor  # int32 [slots, parts]
    down: Tensor  # [slots, parts, highest rank, inputs]
    up: Tensor  # [slots, highest rank, outputs]


@dataclass(frozen=True)
class SamplingBatch:
    """How to sample from each row of logits."""

    temperature: Tensor  # float32; 0 is greedy
    min_p: Tensor  # float32; 0 is off
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    noise_keys: Tensor  # int64, from noise.noise_keys


@dataclass(frozen=True)
class LogitsEditBatch:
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


class Backend(Protocol[Matrix, Stack, Cache]):
    dtype: torch.dtype  # of weights and cache
    activation_dtype: torch.dtype
    device: Device
    description: str
    numerics: str  # backends that agree on this, and on their types, fill a cache with the same bytes
    is_invariant: bool  # whether a token's results are the same in any batch

    def matrix(
        self, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), *, gated: bool = False, precise: bool = False
    ) -> Matrix:
        """Joins [outputs, inputs] weights along their outputs. A gated matrix takes a gate and an up weight.

        A precise one is never quantized.
        """

    def stack(self, count: int, parts_of: Callable[[int], Sequence[Tensor]], *, gated: bool = False) -> Stack:
        """Makes matrices of one shape, one after another."""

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

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None, renews: bool = False
    ) -> Tensor:
        """Takes a residual as rms_norm does. If it `renews`, the result also replaces what it was made from."""

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        """Returns f(x); or if gated, f(first half) * second half."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Returns cap * tanh(x / cap), in x."""

    def scale_and_add(self, x: Tensor, scale: float, other: Tensor | None) -> Tensor:
        """Returns x * scale + other, in x."""

    def adapt(self, x: Tensor, out: Tensor, adapters: LowRank, batch: TokenBatch) -> None:
        """For each token with an adapter, adds x downᵀ up to each part of `out`."""

    def route(self, logits: Tensor, choices: int, normalises: bool, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Returns each token's best experts in order, as int32, and their float32 softmax. Padding chooses -1.

        If it `normalises`, that is the softmax among the chosen.
        """

    def experts(self, x: Tensor, chosen: Tensor, gate_up: Stack, down: Stack, first: int) -> Tensor:
        """Returns the chosen experts' answers side by side. The stacks begin with `first`; any other gives zeros.

        A row of x and of `chosen` may hold several tokens side by side.
        """

    def blend(self, answers: Tensor, weights: Tensor) -> Tensor:
        """Returns the weighted sum of each row's answers, from the first to the last."""

    def rope_and_cache(
        self, qkv: Tensor, rope: Tensor | None, cache: Cache, batch: TokenBatch, norm: HeadNorm | None = None
    ) -> Tensor:
        """Normalises and rotates queries and keys, stores keys and values, and returns the queries. May overwrite qkv.

        A row of `rope` has the cosines and then the sines for one position.
        """

    def attention(
        self, q: Tensor, cache: Cache, batch: TokenBatch, scale: float, sight: AttentionParams = CAUSAL
    ) -> Tensor:
        """Attends from each token to the cached tokens of its request. Blocks before its window are not used."""

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """Returns x[indices]."""

    def copy(self, x: Tensor) -> Tensor:
        """Returns a copy, also under capture."""

    def steer(self, logits: Tensor, steering: LogitsEditBatch) -> None:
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


Ops = Backend[Any, Any, Any]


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
