"""A check of a few milliseconds that one level's kernels agree with the portable ones."""

from collections.abc import Collection

import torch
from torch import Tensor

from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.interface import (
    AttentionParams,
    CacheQuantization,
    CacheShape,
    HeadNorm,
    LogitsEditBatch,
    LowRank,
    SamplingBatch,
    TokenBatch,
)
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.samples import random_weight

# Levels round differently (bfloat16 operands most of all), while a wrong kernel is off by about 1.
_TOLERANCE = 0.03
# Prompt lengths: one across two partitions of keys, then one for each tile height.
_LENGTHS = [270, *range(1, 13)]


def _quantized_products(ops: NativeBackend, format: WeightFormat) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    matrix = ops.matrix([random_weight(format, 40, 300, generator)])
    x = torch.randn((40, 300), generator=generator)
    return torch.cat([ops.linear(x[:count], matrix) for count in (*range(1, 13), 40)])


def _prompts() -> TokenBatch:
    positions = torch.cat([torch.arange(length) for length in _LENGTHS]).int()
    table_rows = torch.repeat_interleave(torch.tensor(_LENGTHS)).int()
    tables = torch.arange(len(_LENGTHS) * 17).view(-1, 17).int()
    return TokenBatch(positions, table_rows, tables, adapter_slots=tables[:, 0] % 3 - 1)


def _quantized_attention(ops: NativeBackend, quantization: CacheQuantization) -> Tensor:
    """There is no rope or norm, so that every level rounds the same numbers to codes."""
    batch = _prompts()
    cache = ops.cache(CacheShape(batch.block_tables.numel(), 16, kv_heads=1, head_size=32, quantization=quantization))
    qkv = torch.randn((len(batch.positions), 96), generator=torch.Generator().manual_seed(0))
    return ops.attention(ops.rope_and_cache(qkv, None, cache, batch), cache, batch, 0.2)


def _run_every_op(ops: NativeBackend) -> dict[str, Tensor]:
    """Returns each op's result on fixed random inputs, by the op's name."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    batch = _prompts()
    positions = batch.positions
    tokens = len(positions)
    cache = ops.cache(CacheShape(batch.block_tables.numel(), 16, kv_heads=1, head_size=32))
    plain = ops.matrix([random(75, 80)], [random(75)])
    gated = ops.matrix([random(40, 80), random(40, 80)], gated=True)
    x = random(tokens, 80)
    q = ops.rope_and_cache(random(tokens, 96), random(270, 32) / 2, cache, batch, HeadNorm(random(2, 32), 1e-5))
    temperature, min_p, top_k, top_p = torch.tensor([[0, 1, 1], [0, 0.01, 0], [0, 0, 9], [1, 1, 0.8]])
    sampling = SamplingBatch(
        temperature=temperature, min_p=min_p, top_k=top_k.int(), top_p=top_p, noise_keys=torch.arange(3)
    )
    rows = positions[:3]
    edited = random(3, 80)
    edits = LogitsEditBatch(
        rows=rows,
        mask_of=rows - 1,
        masks=(random(3, 3) * 1e9).int(),
        edit_ends=rows + 1,
        token_ids=rows,
        edits=random(3, 3),
    )
    ops.edit_logits(edited, edits)
    chosen, weights = ops.route(random(tokens, 5), 2, True, batch)
    stacks = ops.stack(5, lambda _: random(2, 8, 80).unbind(), gated=True), ops.stack(5, lambda _: [random(80, 8)])
    ranks = torch.tensor([[3, 4], [4, 0]]).int()
    adapted = random(tokens, 75)
    down = random(2, 2, 4, 80).to(ops.dtype)
    up = random(2, 4, 75).to(ops.dtype)
    ops.adapt(x, adapted, LowRank(torch.tensor([40, 75]).int(), ranks, down, up), batch)
    return {
        "layer_norm": ops.layer_norm(x, random(80), random(80), 1e-5, random(tokens, 80)),
        "activate": torch.cat([ops.activate(x, "gelu", False), ops.activate(x, "gelu_tanh", True)], 1),
        "soft_cap": ops.soft_cap(ops.scale_and_add(random(tokens, 80), 2, x), 2),
        "experts": ops.blend(ops.experts(x, chosen, *stacks, 0), weights).view(1, -1),
        "adapt": adapted,
        "window": ops.attention(q, cache, batch, 0.2, AttentionParams(20, 3, random(1) / 10)),
        "embed": ops.embed(positions % 75, plain),
        "linear": torch.cat([ops.linear(x[:count], plain) for count in (*range(1, 13), 40)]),
        "gated linear": ops.linear(x[:40], gated),
        "rms_norm": ops.rms_norm(x, random(80), 1e-5, random(tokens, 80)),
        "rope": q,
        "attention": ops.attention(q, cache, batch, 0.2),
        "int8 cache": _quantized_attention(ops, "int8"),
        "fp8 cache": _quantized_attention(ops, "fp8"),
        "edit_logits": edited.clamp(min=-9),
        "sample": ops.sample(x[:3], sampling).float()[None],
        "probabilities": ops.probabilities(x[:3], sampling),
        "score": ops.score(x, rows, rows, 5).logprobs,
    }


def disagreeing_ops(dtype: torch.dtype, level: str, formats: Collection[WeightFormat] = ()) -> list[str]:
    """Returns the names of the ops whose results at `level` are not those of the portable level."""

    def results_of(ops: NativeBackend) -> dict[str, Tensor]:
        return _run_every_op(ops) | {f"linear in {each.name}": _quantized_products(ops, each) for each in formats}

    got, expected = (results_of(NativeBackend(dtype, name, 1)) for name in (level, "portable"))
    return [
        name
        for name, rows in expected.items()
        if not ((got[name] - rows).norm(dim=1) <= _TOLERANCE * rows.norm(dim=1)).all()
    ]
