"""A check of a few milliseconds that one level's kernels agree with the portable ones."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.interface import (
    AttentionParams,
    CacheQuantization,
    CacheShape,
    Convolution,
    ExpertActivation,
    HeadNorm,
    LogitsEditBatch,
    LowRank,
    PagedState,
    PenaltyBatch,
    RopePairs,
    Routing,
    SamplingBatch,
    Scan,
    ScanInputs,
    TokenBatch,
)
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.samples import random_weight
from tune.kernels.state_layout import ScanShape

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


def _ops_on_views(ops: NativeBackend, random: Callable[..., Tensor]) -> dict[str, Tensor]:
    batch = TokenBatch(rows := torch.arange(5).int(), rows, rows[:, None])
    normalised, rotated, gated, x = random(4, 5, 2, 40)
    ops.normalise(normalised, random(2, 40), 1e-5)
    ops.rotate(rotated, random(5, 36), RopePairs(20), batch)
    ops.gate(gated[:, 0], x[:, 1], "sigmoid")
    routing = Routing(choices=3, normalises=True, scoring="sigmoid", bias=random(40), groups=4, chosen_groups=2)
    chosen, weights = ops.route(random(5, 40), routing, batch)
    stacks = ops.stack(2, lambda _: [random(16, 40) / 4]), ops.stack(2, lambda _: [random(40, 8)])
    clamped = ExpertActivation(kind="silu", limit=2, sharpness=1.7)
    return {
        "normalise": normalised.flatten(1),
        "rotate": rotated.flatten(1),
        "gate": ops.join([gated[:, 0], gated[:, 1]]),
        "linear_by_head": ops.linear_by_head(x, stacks[0]),
        "route": chosen * weights,
        "clamped experts": ops.experts(random(5, 40), rows[:, None] % 2, *stacks, 0, clamped).view(1, -1),
    }


def _latent_attention(ops: NativeBackend, random: Callable[..., Tensor]) -> Tensor:
    """A prompt across two partitions of keys, and then its last token as a decode."""
    batch = TokenBatch(positions := torch.arange(300).int(), positions * 0, positions[None, :19])
    last = TokenBatch(positions[-1:], positions[:1], batch.block_tables)
    cache = torch.empty(19, 16, 28, dtype=ops.dtype)
    ops.cache_latents(random(300, 28), cache, batch)
    q, rotated_q = random(300, 1, 28).split([20, 8], 2)
    prompt = ops.latent_attention(q, rotated_q, cache, batch, 0.2)
    return torch.cat([prompt, ops.latent_attention(q[-1:], rotated_q[-1:], cache, last, 0.2)])


def _recurrences(ops: NativeBackend, random: Callable[..., Tensor]) -> dict[str, Tensor]:
    """Each takes two steps of four tokens, and the second begins from a stored state and a pending token."""
    positions = torch.arange(8).int()
    steps = [
        TokenBatch(own, own * 0, positions[None], settled=torch.tensor([settled]).int())
        for own, settled in zip(positions.chunk(2), ([0, 3], [3, 7]), strict=True)
    ]
    state = PagedState(pages=torch.empty(8, 128), first_entry=0)
    convolution = Convolution(weights=random(4, 40), bias=random(40), has_silu=True)
    shape = ScanShape(heads=5, head_size=8, groups=1, key_size=8)
    mamba = Scan(shape=shape, rates=-random(1, 5).exp(), step_biases=random(5), skips=random(5))

    def scanned(scan: Scan, strengths: Tensor | None = None) -> Tensor:
        queries, keys = random(2, 4, 8) / 3
        inputs = ScanInputs(queries=queries, keys=keys, values=random(4, 40), steps=random(4, 5), strengths=strengths)
        return torch.cat([ops.scan(inputs, scan, state, batch) for batch in steps])

    return {
        "convolve": torch.cat([ops.convolve(random(4, 40), convolution, state, batch) for batch in steps]),
        "scan": scanned(mamba),
        "scan with row rates": scanned(replace(mamba, rates=-random(8, 5).exp())),
        "delta rule": scanned(mamba, random(4, 5)),
    }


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
        biases=random(3),
    )
    ops.edit_logits(edited, edits)
    penalties = PenaltyBatch(
        rows=rows,
        history_of=rows,
        prompt_lens=rows,
        lengths=rows + 4,
        strengths=1 + random(3, 3).abs(),
        histories=positions[:18].view(3, 6) % 4,
    )
    ops.penalise(edited, penalties)
    chosen, weights = ops.route(random(tokens, 5), Routing(choices=2, normalises=True), batch)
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
        "window": ops.attention(q, cache, batch, 0.2, AttentionParams(20, 3, random(1) / 10, sinks=random(1))),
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
        "latent_attention": _latent_attention(ops, random),
        **_ops_on_views(ops, random),
        **_recurrences(ops, random),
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
