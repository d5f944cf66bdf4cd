"""Every op in plain torch: the oracle in tests, and the fallback where the native kernels are missing."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from tune.kernels import noise
from tune.kernels.device import CPU, Device, Program, Result
from tune.kernels.interface import (
    CAUSAL,
    GROUPED_INT8_GROUP_SIZE,
    INT8_GROUP_SIZE,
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
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.rounding import to_fp8, to_int8
from tune.kernels.quantized.rows import QuantizedRows
from tune.kernels.quantized.weight import QuantizedWeight, Weight, dense, in_input_order, in_stored_order, runs_of

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class _Quantized:
    """Some outputs of a matrix, as codes and scales."""

    format: WeightFormat
    rows: QuantizedRows
    columns: Tensor | None
    inputs: int

    def __len__(self) -> int:
        return len(self.rows.codes)

    def lookup(self, indices: Tensor) -> Tensor:
        stored = self.rows.map(lambda tensor: tensor[indices]).dequantize(self.format)
        return in_input_order(stored, self.columns, self.inputs)

    def multiply(self, x: Tensor) -> Tensor:
        """Rounds the activations as the native backend does."""
        x = in_stored_order(x, self.columns)
        if not self.format.is_fp8:
            x = _round_in_groups(x, GROUPED_INT8_GROUP_SIZE if self.format.group_size else INT8_GROUP_SIZE)
        out = functional.linear(x, replace(self.rows, row_scales=None).dequantize(self.format))
        return out if self.rows.row_scales is None else out * self.rows.row_scales


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight and bias. The weight is in runs of outputs, each of one format."""

    runs: list[Tensor | _Quantized]
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class Cache:
    """One layer's KV cache: [keys or values, block, offset, KV head, head size].

    A quantized one is bytes. There, a head's codes are followed by the four bytes of their scale.
    """

    shape: CacheShape
    data: Tensor

    def encode(self, heads: Tensor) -> Tensor:
        if not self.shape.quantization:
            return heads.to(self.data.dtype)
        codes, scale = (to_int8 if self.shape.quantization == "int8" else to_fp8)(heads.contiguous())
        return torch.cat([codes.view(torch.uint8), scale.view(torch.uint8)], -1)

    def decode(self, stored: Tensor) -> Tensor:
        if not self.shape.quantization:
            return stored.float()
        codes, scale = stored.tensor_split([self.shape.head_size], -1)
        code_dtype = torch.int8 if self.shape.quantization == "int8" else torch.float8_e4m3fn
        return codes.view(code_dtype).float() * scale.contiguous().view(torch.float32)


def _round_in_groups(x: Tensor, size: int) -> Tensor:
    """Returns activations as they are after int8 quantization, with a scale for each group."""
    whole, scale = to_int8(functional.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size)))
    return (whole * scale).flatten(1)[:, : x.shape[1]]


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    cos, sin = rope[:, None].chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _attend(queries: Tensor, kv: Tensor, distances: Tensor, scale: float, params: AttentionParams) -> Tensor:
    """Attention for one request.

    `queries` is [head, token, size] and `kv` is [2, KV head, key, size]. `distances` is [token, key]: how many
    positions the key lies before the token.
    """
    keys, values = kv
    masked = ((distances < 0) & params.is_causal) | (distances >= (params.window or math.inf))
    bias = torch.zeros_like(queries[:1, :, :1]) if params.slopes is None else -params.slopes[:, None, None] * distances
    bias = torch.where(masked, -math.inf, bias)
    if not params.cap:
        return functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale, enable_gqa=True)
    keys, values = kv.repeat_interleave(len(queries) // len(keys), 1)
    capped = (queries @ keys.mT * scale / params.cap).tanh() * params.cap
    return torch.matmul((capped + bias).softmax(-1), values)


def _filtered_logits(logits: Tensor, temperature: float, min_p: float, top_k: int, top_p: float) -> Tensor:
    """Returns one row's logits over the temperature, with minus infinity for the tokens that a filter drops."""
    if temperature == 0:
        return functional.one_hot(logits.argmax(), len(logits)).double().log()
    scores = (logits.double() - logits.max()) / temperature
    ordered = scores[scores.exp() >= min_p].sort(descending=True).values
    if 0 < top_k < len(ordered):
        ordered = ordered[ordered >= ordered[top_k - 1]]
    if top_p < 1:
        shares = ordered.softmax(0)
        ordered = ordered[: max(1, int((shares.cumsum(0) - shares < top_p).sum()))]
    return scores.masked_fill(scores < ordered[-1], -math.inf)


def _filtered_rows(logits: Tensor, sampling: SamplingBatch) -> Iterator[Tensor | None]:
    """Yields the filtered logits of each row, or None if its highest logit is not finite."""
    settings = (each.tolist() for each in (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p))
    for row, *its_settings in zip(logits, *settings, strict=True):
        yield _filtered_logits(row, *its_settings) if row.max().isfinite() else None


class ReferenceBackend:
    """The op interface in plain torch."""

    is_invariant = False

    def __init__(self, dtype: torch.dtype, *, device: Device = CPU) -> None:
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.device = device
        self.description = f"reference (plain torch on {device.name})"
        self.numerics = f"{self.description} {torch.__version__}"

    def matrix(self, parts: Sequence[Weight], biases: Sequence[Tensor] = (), *, gated: bool = False) -> Matrix:
        runs = [self._run(parts[run.start : run.stop]) for run in runs_of(parts)]
        return Matrix(runs, self.vector(torch.cat(list(biases))) if biases else None, gated)

    def _run(self, parts: Sequence[Weight]) -> Tensor | _Quantized:
        place = self.device.place
        quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
        if not quantized:
            return torch.cat([dense(part).to(place, self.dtype) for part in parts])
        first = quantized[0]
        pieces = [rows.with_row_scales() for part in quantized for _, rows in part.pieces()]
        rows = QuantizedRows.joined(pieces).map(lambda tensor: tensor.to(place))
        return _Quantized(first.format, rows, None if first.columns is None else first.columns.to(place), first.inputs)

    def stack(self, count: int, parts_of: Callable[[int], Sequence[Weight]], *, gated: bool = False) -> list[Matrix]:
        return [self.matrix(parts_of(index), gated=gated) for index in range(count)]

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device.place, torch.float32, copy=True)

    def cache(self, shape: CacheShape) -> Cache:
        sizes = (2, shape.num_blocks, shape.block_size, shape.kv_heads)
        if shape.quantization:
            return Cache(shape, self.device.reserve((*sizes, shape.head_size + torch.float32.itemsize), torch.uint8))
        return Cache(shape, self.device.reserve((*sizes, shape.head_size), self.dtype))

    def blocks(self, cache: Cache) -> Tensor:
        return cache.data.permute(1, 3, 0, 2, 4)

    def embed(self, token_ids: Tensor, table: Matrix, first: int = 0) -> Tensor:
        (weight,) = table.runs
        indices = (token_ids - first).clamp(0, len(weight) - 1)
        rows = weight[indices].float() if isinstance(weight, Tensor) else weight.lookup(indices)
        return rows.masked_fill((indices != token_ids - first)[:, None], 0)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        products = [
            functional.linear(x.to(self.dtype), run).float() if isinstance(run, Tensor) else run.multiply(x)
            for run in matrix.runs
        ]
        out = torch.cat(products, 1)
        if matrix.bias is not None:
            out += matrix.bias
        return self.activate(out, "silu", gated=True) if matrix.gated else out

    logits = linear

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            x = residual.add_(x)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None = None,
        post_norm: bool = False,
    ) -> Tensor:
        total = x if residual is None else residual.add_(x)
        out = functional.layer_norm(total, weight.shape, weight, bias, eps)
        if post_norm:
            total.copy_(out)
        return out

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        half = x.shape[1] // 2
        return _ACTIVATIONS[kind](x[:, :half]) * x[:, half:] if gated else _ACTIVATIONS[kind](x)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def scale_and_add(self, x: Tensor, scale: float, other: Tensor | None) -> Tensor:
        return x.mul_(scale).add_(0 if other is None else other)

    def adapt(self, x: Tensor, out: Tensor, adapters: LowRank, batch: TokenBatch) -> None:
        assert batch.adapter_slots is not None
        slots = batch.adapter_slots[batch.table_rows]
        ends = [0, *adapters.ends.tolist()]
        for slot in set(slots.tolist()) - {-1}:
            for part, rank in enumerate(adapters.ranks[slot].tolist()):
                rows = slots == slot
                own = slice(ends[part], ends[part + 1])
                down = adapters.down[slot, part, :rank].float()
                up = adapters.up[slot, :rank, own].float()
                out[rows, own] += x[rows] @ down.T @ up

    def route(self, logits: Tensor, choices: int, normalises: bool, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :choices]
        weights = logits.gather(1, chosen).softmax(1) if normalises else logits.softmax(1).gather(1, chosen)
        is_padding = (batch.table_rows == batch.padding_row)[:, None]
        return chosen.int().masked_fill(is_padding, -1), weights.masked_fill(is_padding, 0)

    def experts(self, x: Tensor, chosen: Tensor, gate_up: list[Matrix], down: list[Matrix], first: int) -> Tensor:
        tokens = x.reshape(-1, len(down[0].runs[0]))
        chosen = chosen.reshape(len(tokens), -1) - first
        out = x.new_zeros(*chosen.shape, tokens.shape[1])
        for expert in set(chosen.flatten().tolist()) & set(range(len(down))):
            assignments = (chosen == expert).nonzero(as_tuple=True)
            out[assignments] = self.linear(self.linear(tokens[assignments[0]], gate_up[expert]), down[expert])
        return out.view(len(x), -1)

    def blend(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return (outputs.reshape(*weights.shape, -1) * weights[:, :, None]).sum(1)

    def rope_and_cache(
        self, qkv: Tensor, rope: Tensor | None, cache: Cache, batch: TokenBatch, norm: HeadNorm | None = None
    ) -> Tensor:
        block_size = cache.shape.block_size
        kv_heads = cache.shape.kv_heads
        heads = qkv.unflatten(1, (-1, cache.shape.head_size))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norm:
            q, k = self.rms_norm(q, norm.gains[0], norm.eps), self.rms_norm(k, norm.gains[1], norm.eps)
        if rope is not None:
            angles = rope[batch.positions if batch.rope_rows is None else batch.rope_rows]
            q, k = _rotate(q, angles), _rotate(k, angles)
        blocks = batch.block_tables[batch.table_rows, batch.positions // block_size]
        offsets = batch.positions % block_size
        cache.data[0, blocks, offsets] = cache.encode(k)
        cache.data[1, blocks, offsets] = cache.encode(v)
        return torch.flatten(q, 1)

    def attention(
        self, q: Tensor, cache: Cache, batch: TokenBatch, scale: float, params: AttentionParams = CAUSAL
    ) -> Tensor:
        block_size = cache.shape.block_size
        rows, counts = (part.tolist() for part in batch.table_rows.unique_consecutive(return_counts=True))
        outputs = []
        for row, queries, positions in zip(rows, q.split(counts), batch.positions.split(counts), strict=True):
            first = max(int(positions[0]) + 1 - params.window, 0) if params.window else 0
            seen = torch.arange(first, int(positions[-1]) + 1, device=q.device)
            stored = cache.data[:, batch.block_tables[row, seen // block_size], seen % block_size]
            kv = cache.decode(stored).transpose(1, 2)
            queries = queries.unflatten(1, (-1, cache.shape.head_size)).transpose(0, 1)
            outputs.append(_attend(queries, kv, positions[:, None] - seen, scale, params).transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def edit_logits(self, logits: Tensor, edits: LogitsEditBatch) -> None:
        counts = edits.edit_ends.diff(prepend=edits.edit_ends.new_zeros(1))
        edited = (edits.rows.repeat_interleave(counts), edits.token_ids)
        bias, divisor, penalty = edits.edits.T
        x = logits[edited] + bias
        logits[edited] = torch.where(x > 0, x / divisor, x * divisor) - penalty
        bits = torch.arange(32, device=logits.device)
        allowed = (edits.masks[:, :, None] >> bits & 1).flatten(1)[:, : logits.shape[1]]
        rows = edits.rows[edits.mask_of >= 0]
        which = edits.mask_of[edits.mask_of >= 0]
        logits[rows] = logits[rows].masked_fill(allowed[which] == 0, -math.inf)

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        token_ids = torch.full((len(logits),), -1, dtype=torch.int32, device=logits.device)
        for row, scores in enumerate(_filtered_rows(logits, sampling)):
            if scores is not None:
                if sampling.temperature[row]:
                    scores += torch.from_numpy(noise.gumbel(int(sampling.noise_keys[row]), len(scores))).to(scores)
                token_ids[row] = scores.argmax()
        return token_ids

    def probabilities(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        nothing = torch.zeros_like(logits[0])
        return torch.stack(
            [nothing if each is None else each.softmax(0).float() for each in _filtered_rows(logits, sampling)]
        )

    def score(self, logits: Tensor, rows: Tensor, targets: Tensor, count: int) -> TokenLogprobs:
        logits = logits[rows]
        ids = torch.cat([targets[:, None], logits.topk(count).indices], 1)
        ranks = 1 + (logits > logits.gather(1, ids[:, :1])).sum(1)
        return TokenLogprobs(ids.int(), logits.log_softmax(1).gather(1, ids), ranks.int())

    def capture_sizes(self, max_rows: int) -> list[int]:
        return []

    def capture(self, step: Program[Result], max_rows: int, capture_sizes: Sequence[int] = ()) -> Program[Result]:
        return step
