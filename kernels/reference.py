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
    TokenBatch,
    TokenLogprobs,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight and bias, as plain tensors."""

    weight: Tensor
    scale: Tensor | None  # [outputs, 1], for int8 weights
    bias: Tensor | None
    gated: bool


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes symmetrically along the last dimension. Returns whole numbers in [-127, 127], and their scales."""
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round(), scale


def _round_in_groups(x: Tensor) -> Tensor:
    """Returns activations as they are after int8 quantization, with a scale for each group."""
    groups = functional.pad(x, (0, -x.shape[1] % INT8_GROUP_SIZE)).unflatten(1, (-1, INT8_GROUP_SIZE))
    whole, scale = quantize(groups)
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
    """The op interface in plain torch. A cache is a tensor of [keys or values, block, offset, KV head, head size]."""

    is_invariant = False

    def __init__(self, dtype: torch.dtype, *, int8: bool = False, device: Device = CPU) -> None:
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.device = device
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
        tokens = x.reshape(-1, len(down[0].weight))
        chosen = chosen.reshape(len(tokens), -1) - first
        out = x.new_zeros(*chosen.shape, tokens.shape[1])
        for expert in set(chosen.flatten().tolist()) & set(range(len(down))):
            assignments = (chosen == expert).nonzero(as_tuple=True)
            out[assignments] = self.linear(self.linear(tokens[assignments[0]], gate_up[expert]), down[expert])
        return out.view(len(x), -1)

    def blend(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return (outputs.reshape(*weights.shape, -1) * weights[:, :, None]).sum(1)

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
        cache[0, blocks, offsets] = k.to(self.dtype)
        cache[1, blocks, offsets] = v.to(self.dtype)
        return torch.flatten(q, 1)

    def attention(
        self, q: Tensor, cache: Tensor, batch: TokenBatch, scale: float, params: AttentionParams = CAUSAL
    ) -> Tensor:
        _, _, block_size, _, head_size = cache.shape
        rows, counts = (part.tolist() for part in batch.table_rows.unique_consecutive(return_counts=True))
        outputs = []
        for row, queries, positions in zip(rows, q.split(counts), batch.positions.split(counts), strict=True):
            first = max(int(positions[0]) + 1 - params.window, 0) if params.window else 0
            seen = torch.arange(first, int(positions[-1]) + 1, device=q.device)
            kv = cache[:, batch.block_tables[row, seen // block_size], seen % block_size].transpose(1, 2).float()
            queries = queries.unflatten(1, (-1, head_size)).transpose(0, 1)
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
