"""The op interface on Triton kernels and cuBLAS. Activations have the weights' type; the residual is float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tune.kernels.device import Device, Program, Result
from tune.kernels.gpu import attention, dense, experts, lora, matmul, paging, rowwise
from tune.kernels.gpu.logits import edit_logits, score
from tune.kernels.gpu.sampling import probabilities, sample
from tune.kernels.interface import (
    CAUSAL,
    MAX_PADDING,
    Activation,
    AttentionParams,
    CacheShape,
    HeadNorm,
    LogitsEditBatch,
    LowRank,
    SamplingBatch,
    TokenBatch,
    TokenLogprobs,
)
from tune.kernels.quantized.weight import Weight

# A larger step gets no CUDA graph. It takes so long that the launches are hidden, and it is spared the padding.
_MAX_GRAPH_ROWS = 1024
_ROWS_LOADED_AT_ONCE = 4096  # bounds the float32 copy that quantizing needs


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight and bias on the device. A stack of experts has one more dimension in front."""

    weight: Tensor
    scales: Tensor | None  # [outputs], for int8 weights
    bias: Tensor | None
    gated: bool


class TritonBackend:
    """The op interface on a GPU, or on the CPU under Triton's interpreter.

    Token ids, positions and block ids are trusted to be in range.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: Device,
        programs: int,
        *,
        deterministic: bool = False,
        compile: bool = False,
    ) -> None:
        """`programs` is how many programs of the attention kernel the device runs at once."""
        self.dtype = dtype
        self.activation_dtype = dtype
        self.device = device
        details = [device.name]
        if deterministic:
            details.append("deterministic")
        if compile:
            details.append("compiled")
        self.description = f"triton ({', '.join(details)})"
        self.numerics = f"{self.description} {torch.__version__}"
        self._int8 = False
        self.is_invariant = deterministic
        self._attention_programs = 1 if deterministic else programs
        self._dense = dense.compiled_linear() if compile else dense.linear

    def matrix(self, parts: Sequence[Weight], biases: Sequence[Tensor] = (), *, gated: bool = False) -> Matrix:
        weight, scales = self._reserve((sum(map(len, parts)), parts[0].shape[1]), self._int8)
        self._fill(weight, scales, parts)
        bias = torch.cat(list(biases)).to(self.device.place, self.dtype) if biases else None
        return Matrix(weight, scales, bias, gated)

    def stack(self, count: int, parts_of: Callable[[int], Sequence[Weight]], *, gated: bool = False) -> Matrix:
        first = parts_of(0)
        weight, scales = self._reserve((count, sum(map(len, first)), first[0].shape[1]), self._int8)
        for index in range(count):
            self._fill(weight[index], None if scales is None else scales[index], parts_of(index) if index else first)
        return Matrix(weight, scales, None, gated)

    def _reserve(self, sizes: Sequence[int], int8: bool) -> tuple[Tensor, Tensor | None]:
        scales = torch.empty(sizes[:-1], device=self.device.place) if int8 else None
        return self.device.reserve(sizes, torch.int8 if int8 else self.dtype), scales

    def _fill(self, weight: Tensor, scales: Tensor | None, parts: Sequence[Tensor]) -> None:
        first = 0
        for rows in (rows for part in parts for rows in part.split(_ROWS_LOADED_AT_ONCE)):
            values = rows.to(self.device.place).to(self.dtype)
            end = first + len(rows)
            if scales is not None:
                values, scale = quantize(values.float())
                scales[first:end] = scale[:, 0]
            weight[first:end] = values
            first = end

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device.place, torch.float32, copy=True).contiguous()

    def cache(self, shape: CacheShape) -> paging.Cache:
        return paging.reserve(shape, self.dtype, self.device)

    def blocks(self, cache: paging.Cache) -> Tensor:
        return paging.blocks(cache)

    def embed(self, token_ids: Tensor, table: Matrix, first: int = 0) -> Tensor:
        return rowwise.embed(token_ids, table.weight, table.scales, first)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not self._int8 and not self.is_invariant:
            return self._dense(x, matrix.weight, matrix.bias, matrix.gated)
        out = matmul.matmul(x, matrix.weight, matrix.scales, matrix.bias, self.dtype, self.is_invariant)
        return rowwise.activate(out, "silu", gated=True) if matrix.gated else out

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not self._int8 and not self.is_invariant:
            return dense.logits(x, matrix.weight, matrix.bias)
        return matmul.matmul(x, matrix.weight, matrix.scales, matrix.bias, torch.float32, self.is_invariant)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return rowwise.norm(x, weight, None, eps, residual, False, self.dtype)

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None = None,
        post_norm: bool = False,
    ) -> Tensor:
        return rowwise.norm(x, weight, bias, eps, residual, post_norm, self.dtype)

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        return rowwise.activate(x, kind, gated)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def scale_and_add(self, x: Tensor, scale: float, other: Tensor | None) -> Tensor:
        return x.mul_(scale) if other is None else torch.add(other, x, alpha=scale, out=x)

    def adapt(self, x: Tensor, out: Tensor, adapters: LowRank, batch: TokenBatch) -> None:
        lora.adapt(x, out, adapters, batch)

    def route(self, logits: Tensor, choices: int, normalises: bool, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        return experts.route(logits, choices, normalises, batch)

    def experts(self, x: Tensor, chosen: Tensor, gate_up: Matrix, down: Matrix, first: int) -> Tensor:
        tokens = x.view(-1, down.weight.shape[1])
        assignments = experts.Assignments(chosen.view(len(tokens), -1), first, len(down.weight), self.is_invariant)
        inner = rowwise.activate(assignments.matmul(tokens, gate_up.weight, gate_up.scales), "silu", gated=True)
        return assignments.matmul(inner, down.weight, down.scales).view(len(x), -1)

    def blend(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return experts.blend(outputs, weights)

    def rope_and_cache(
        self, qkv: Tensor, rope: Tensor | None, cache: paging.Cache, batch: TokenBatch, norm: HeadNorm | None = None
    ) -> Tensor:
        return paging.rope_and_cache(qkv, rope, cache, batch, norm)

    def attention(
        self, q: Tensor, cache: paging.Cache, batch: TokenBatch, scale: float, params: AttentionParams = CAUSAL
    ) -> Tensor:
        return attention.attention(q, cache, batch, scale, params, self._attention_programs)

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def edit_logits(self, logits: Tensor, edits: LogitsEditBatch) -> None:
        edit_logits(logits, edits)

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        return sample(logits, sampling)

    def probabilities(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        return probabilities(logits, sampling)

    def score(self, logits: Tensor, rows: Tensor, targets: Tensor, count: int) -> TokenLogprobs:
        return score(logits, rows, targets, count)

    def capture_sizes(self, max_rows: int) -> list[int]:
        """The sizes double up to 8 and rise by 8 up to 64. Then each is at most a quarter above the last."""
        sizes = [1]
        while sizes[-1] < min(max_rows, _MAX_GRAPH_ROWS):
            rows = sizes[-1]
            rise = rows if rows < 8 else min(max((1 << rows.bit_length()) // 8, 8), MAX_PADDING)
            sizes.append(min(rows + rise, max_rows))
        return sizes

    def capture(self, step: Program[Result], max_rows: int, capture_sizes: Sequence[int] = ()) -> Program[Result]:
        return self.device.record(step, capture_sizes)
