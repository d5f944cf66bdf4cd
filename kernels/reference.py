"""Every op in plain torch: the oracle in tests, and the fallback where the native kernels are missing."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tune.kernels import noise
from tune.kernels.device import CPU, Device, Program, Result
from tune.kernels.interface import (
    CAUSAL,
    INT8_GROUP_SIZE,
    Activation,
    AttentionParams,
    CacheShape,
    HeadNorm,
    LogitsEditBatch,
    LowRank,
    SamplingBatch,
    Scores,
    TokenBatch,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    scale: Tensor | None  # [outputs, 1], for int8 weights
    bias: Tensor | None
    gated: bool


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whole numbers in [-127, 127] and the scale of each last dimension."""
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round(), scale


def _round_in_groups(x: Tensor) -> Tensor:
    groups = functional.pad(x, (0, -x.shape[1] % INT8_GROUP_SIZE)).unflatten(1, (-1, INT8_GROUP_SIZE))
    whole, scale = quantize(groups)
    return (whole * scale).flatten(1)[:, : x.shape[1]]


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    cos, sin = rope[:, None].chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _attend(queries: Tensor, kv: Tensor, distances: Tensor, scale: float, sight: AttentionParams) -> Tensor:
    """Takes [head, token, size], [keys or values, KV head, key, size], and how far each key lies behind each token."""
    keys, values = kv
    hidden = ((distances < 0) & sight.is_causal) | (distances >= (sight.window or math.inf))
    bias = torch.zeros_like(queries[:1, :, :1]) if sight.slopes is None else -sight.slopes[:, None, None] * distances
    bias = torch.where(hidden, -math.inf, bias)
    if not sight.cap:
        return functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale, enable_gqa=True)
    keys, values = kv.repeat_interleave(len(queries) // len(keys), 1)
    return torch.matmul(((queries @ keys.mT * scale / sight.cap).tanh() * sight.cap + bias).softmax(-1), values)


def _scores(logits: Tensor, temperature: float, min_p: float, top_k: int, top_p: float) -> Tensor:
    """Returns the scaled logits of the tokens that may be drawn, and minus infinity for the others."""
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


def _each_row(logits: Tensor, s: SamplingBatch) -> Iterator[Tensor | None]:
    settings = (each.tolist() for each in (s.temperature, s.min_p, s.top_k, s.top_p))
    for row in zip(logits, *settings, strict=True):
        yield _scores(*row) if row[0].max().isfinite() else None


class ReferenceBackend:
    """A cache is a tensor of [keys or values, block, offset, KV head, head size]."""

    is_invariant = False

    def __init__(self, dtype: torch.dtype, *, int8: bool = False, device: Device = CPU) -> None:
        self.dtype, self.activation_dtype, self.device = dtype, torch.float32, device
        self.description = f"reference (plain torch on {device.name})"
        self.numerics = f"{self.description} {torch.__version__}"
        self._int8 = int8

    def matrix(
        self, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), *, gated: bool = False, precise: bool = False
    ) -> Matrix:
        weight = torch.cat([part.to(self.device.place, self.dtype) for part in parts])
        bias = self.vector(torch.cat(list(biases))) if biases else None
        if precise or not self._int8:
            return Matrix(weight, None, bias, gated)
        whole, scale = quantize(weight.float())
        return Matrix(whole.to(torch.int8), scale, bias, gated)

    def stack(self, count: int, parts_of: Callable[[int], Sequence[Tensor]], *, gated: bool = False) -> list[Matrix]:
        return [self.matrix(parts_of(index), gated=gated) for index in range(count)]

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device.place, torch.float32, copy=True)

    def cache(self, shape: CacheShape) -> Tensor:
        sizes = (2, shape.num_blocks, shape.block_size, shape.kv_heads, shape.head_size)
        return self.device.reserve(sizes, self.dtype)

    def blocks(self, cache: Tensor) -> Tensor:
        return cache.permute(1, 3, 0, 2, 4)

    def embed(self, token_ids: Tensor, table: Matrix, first: int = 0) -> Tensor:
        indices = (token_ids - first).clamp(0, len(table.weight) - 1)
        rows = table.weight[indices].float().masked_fill((indices != token_ids - first)[:, None], 0)
        return rows if table.scale is None else rows * table.scale[indices]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.scale is None:
            out = functional.linear(x.to(self.dtype), matrix.weight).float()
        else:
            out = functional.linear(_round_in_groups(x), matrix.weight.float()) * matrix.scale.T
        if matrix.bias is not None:
            out += matrix.bias
        return self.activate(out, "silu", gated=True) if matrix.gated else out

    logits = linear

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            x = residual.add_(x)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None, renews: bool = False
    ) -> Tensor:
        total = x if residual is None else residual.add_(x)
        out = functional.layer_norm(total, weight.shape, weight, bias, eps)
        if renews:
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
        slots, ends = batch.adapter_slots[batch.table_rows], [0, *adapters.ends.tolist()]
        for slot in set(slots.tolist()) - {-1}:
            for part, rank in enumerate(adapters.ranks[slot].tolist()):
                rows, own = slots == slot, slice(ends[part], ends[part + 1])
                down, up = adapters.down[slot, part, :rank].float(), adapters.up[slot, :rank, own].float()
                out[rows, own] += x[rows] @ down.T @ up

    def route(self, logits: Tensor, choices: int, normalises: bool, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :choices]
        weights = logits.gather(1, chosen).softmax(1) if normalises else logits.softmax(1).gather(1, chosen)
        is_padding = (batch.table_rows == batch.padding_row)[:, None]
        return chosen.int().masked_fill(is_padding, -1), weights.masked_fill(is_padding, 0)

    def experts(self, x: Tensor, chosen: Tensor, gate_up: list[Matrix], down: list[Matrix], first: int) -> Tensor:
        tokens = x.reshape(-1, len(down[0].weight))
        chosen = chosen.reshape(len(tokens), -1) - first
        out = x.new_zeros(*chosen.shape, tokens.shape[1])
        for expert in set(chosen.flatten().tolist()) & set(range(len(down))):
            picks = (chosen == expert).nonzero(as_tuple=True)
            out[picks] = self.linear(self.linear(tokens[picks[0]], gate_up[expert]), down[expert])
        return out.view(len(x), -1)

    def blend(self, answers: Tensor, weights: Tensor) -> Tensor:
        return (answers.reshape(*weights.shape, -1) * weights[:, :, None]).sum(1)

    def rope_and_cache(
        self, qkv: Tensor, rope: Tensor | None, cache: Tensor, batch: TokenBatch, norm: HeadNorm | None = None
    ) -> Tensor:
        _, _, block_size, kv_heads, head_size = cache.shape
        heads = qkv.unflatten(1, (-1, head_size))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norm:
            q, k = self.rms_norm(q, norm.gains[0], norm.eps), self.rms_norm(k, norm.gains[1], norm.eps)
        if rope is not None:
            angles = rope[batch.positions if batch.rope_rows is None else batch.rope_rows]
            q, k = _rotate(q, angles), _rotate(k, angles)
        blocks = batch.block_tables[batch.table_rows, batch.positions // block_size]
        offsets = batch.positions % block_size
        cache[0, blocks, offsets], cache[1, blocks, offsets] = k.to(self.dtype), v.to(self.dtype)
        return torch.flatten(q, 1)

    def attention(
        self, q: Tensor, cache: Tensor, batch: TokenBatch, scale: float, sight: AttentionParams = CAUSAL
    ) -> Tensor:
        _, _, block_size, _, head_size = cache.shape
        rows, counts = (part.tolist() for part in batch.table_rows.unique_consecutive(return_counts=True))
        outputs = []
        for row, queries, positions in zip(rows, q.split(counts), batch.positions.split(counts), strict=True):
            first = max(int(positions[0]) + 1 - sight.window, 0) if sight.window else 0
            seen = torch.arange(first, int(positions[-1]) + 1, device=q.device)
            kv = cache[:, batch.block_tables[row, seen // block_size], seen % block_size].transpose(1, 2).float()
            queries = queries.unflatten(1, (-1, head_size)).transpose(0, 1)
            outputs.append(_attend(queries, kv, positions[:, None] - seen, scale, sight).transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def steer(self, logits: Tensor, steering: LogitsEditBatch) -> None:
        counts = steering.edit_ends.diff(prepend=steering.edit_ends.new_zeros(1))
        edited = (steering.rows.repeat_interleave(counts), steering.token_ids)
        bias, divisor, penalty = steering.edits.T
        x = logits[edited] + bias
        logits[edited] = torch.where(x > 0, x / divisor, x * divisor) - penalty
        bits = torch.arange(32, device=logits.device)
        allowed = (steering.masks[:, :, None] >> bits & 1).flatten(1)[:, : logits.shape[1]]
        rows, which = steering.rows[steering.mask_of >= 0], steering.mask_of[steering.mask_of >= 0]
        logits[rows] = logits[rows].masked_fill(allowed[which] == 0, -math.inf)

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        drawn = torch.full((len(logits),), -1, dtype=torch.int32, device=logits.device)
        for row, scores in enumerate(_each_row(logits, sampling)):
            if scores is not None:
                if sampling.temperature[row]:
                    scores += torch.from_numpy(noise.gumbel(int(sampling.noise_keys[row]), len(scores))).to(scores)
                drawn[row] = scores.argmax()
        return drawn

    def probabilities(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        nothing = torch.zeros_like(logits[0])
        return torch.stack(
            [nothing if each is None else each.softmax(0).float() for each in _each_row(logits, sampling)]
        )

    def score(self, logits: Tensor, rows: Tensor, targets: Tensor, count: int) -> Scores:
        logits = logits[rows]
        ids = torch.cat([targets[:, None], logits.topk(count).indices], 1)
        ranks = 1 + (logits > logits.gather(1, ids[:, :1])).sum(1)
        return Scores(ids.int(), logits.log_softmax(1).gather(1, ids), ranks.int())

    def ladder(self, max_rows: int) -> list[int]:
        return []

    def capture(self, step: Program[Result], max_rows: int, ladder: Sequence[int] = ()) -> Program[Result]:
        return step
