"""The checks of gpu.py. An error is the norm of the difference over that of the expected row, in the worst row."""

import random
from dataclasses import replace

import torch
from gpu_bench import Bench

from tune.engine.kv_cache.request_blocks import NewBlocks
from tune.engine.protocol import NewRequest, Sampling
from tune.engine.steps import Chunk, Step
from tune.engine.worker.worker import Worker
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.selfcheck import TOLERANCE, relative_error
from tune.kernels.interface import CacheShape, TokenBatch

# Two right implementations in bfloat16 drift apart by a percent or so over 32 layers; other tokens give 1.4.
MODEL_TOLERANCE = 0.1
BLOCK = 16
Steps = list[list[int]]  # how many tokens each request runs in each step


def _sizes(bench: Bench, **more: bool) -> selfcheck.Sizes:
    spec, s = bench.spec, bench.attention
    return selfcheck.Sizes(spec.hidden_size, s.heads, s.kv_heads, s.head_size, BLOCK, spec.vocab_size, **more)


def formats(bench: Bench) -> None:
    ops, sizes = bench.ops(), _sizes(bench, has_experts=True)
    for format in bench.sizes.formats:
        worst, error = max(selfcheck.format_errors(ops, sizes, format).items(), key=lambda each: each[1])
        bench.check(f"{format.name}, worst in {worst}", error, selfcheck.tolerance_of(format))


def families(bench: Bench) -> None:
    """Latent attention, recurrences and routers, at the sizes of models that have them."""
    for mode, ops in {"": bench.ops(), ", deterministic": bench.ops(deterministic=True)}.items():
        for name, part in bench.sizes.parts:
            worst, error = max(selfcheck.part_errors(ops, _sizes(bench), part).items(), key=lambda each: each[1])
            bench.check(f"{name}{mode}, worst in {worst}", error, TOLERANCE)


def kernels(bench: Bench) -> None:
    sizes = _sizes(bench, beyond_llama=True)
    for name, error in selfcheck.errors(bench.ops(), sizes).items():
        bench.check(name, error, TOLERANCE)
    others = {"deterministic": (bench.ops(deterministic=True), sizes)}
    for quantization in ("int8", "fp8"):
        others[f"an {quantization} cache"] = (bench.ops(), replace(sizes, cache_quantization=quantization))
    for size in bench.sizes.other_head_sizes:
        others[f"heads of {size}"] = (
            bench.ops(),
            replace(sizes, heads=6, kv_heads=2, head_size=size, block_size=48, beyond_llama=False),
        )
    for name, (ops, its_sizes) in others.items():
        worst, error = max(selfcheck.errors(ops, its_sizes).items(), key=lambda each: each[1])
        bench.check(f"{name}, worst in {worst}", error, TOLERANCE)
    bench.check("blocks beyond 2^32 values", _far_blocks_error(bench), 0)


def _far_blocks_error(bench: Bench) -> float:
    s, ops, place = bench.attention, bench.ops(), bench.device.place
    blocks = (1 << 32) // (2 * BLOCK * s.kv_heads * s.head_size) + 2
    cache, results = ops.cache(CacheShape(blocks, BLOCK, s.kv_heads, s.head_size)), []
    qkv, rope = bench.random(20, (s.heads + 2 * s.kv_heads) * s.head_size), bench.random(20, s.head_size).float()
    positions = torch.arange(20, dtype=torch.int32, device=place)
    for table in ([2, 3], [blocks - 1, blocks // 2]):
        batch = TokenBatch(positions, 0 * positions, torch.tensor([table], dtype=torch.int32).to(place))
        results.append(ops.attention(ops.rope_and_cache(qkv.clone(), rope, cache, batch), cache, batch, 0.1))
    return relative_error(*results) + relative_error(cache[-1].flatten(1), cache[2].flatten(1))


def _logits(worker: Worker, steps: Steps) -> dict[tuple[int, int], torch.Tensor]:
    """Feeds fixed random tokens, and returns the logits after each chunk by its request and length."""
    done, found = [0] * len(steps[0]), {}
    blocks = -(-max(map(sum, zip(*steps, strict=True))) // BLOCK)
    texts = [random.Random(row).choices(range(worker.info.vocab_size), k=blocks * BLOCK) for row in range(len(done))]
    for counts in steps:
        step = Step([])
        for row, count in enumerate(counts):
            if count:
                table = list(range(row * blocks, (row + 1) * blocks))
                step.chunks.append(
                    Chunk(
                        row=row,
                        start=done[row],
                        token_ids=texts[row][done[row] :][:count],
                        num_logits=1,
                        new_blocks=[NewBlocks(0, 0, table)],
                        sampling=Sampling(),
                    )
                )
                done[row] += count
        worker.runner.forward(step)
        worker.runner.sample(step, {})()
        found |= {
            (chunk.row, done[chunk.row]): worker.runner.sampler.logits[i].clone() for i, chunk in enumerate(step.chunks)
        }
    return found


def _error(got: dict, expected: dict) -> float:
    return relative_error(*(torch.stack([each[key] for key in expected]) for each in (got, expected)))


def _small(bench: Bench, **knobs: object) -> Worker:
    return bench.worker(cache_memory="1GiB", max_num_seqs=4, **knobs)


def whole_model(bench: Bench) -> None:
    """Each graph is replayed for different batches, with and without padding."""
    long = bench.sizes.checked_prompt
    steps = [[long, 0, 0], [1, 5, 0], [1, 1, 6], [1, 1, 1], [1, 0, 0], [0, 1, 0]]
    replayed = _logits(_small(bench), steps)
    eager = _logits(_small(bench, enforce_eager=True), steps)
    bench.check("graph replay against eager", _error(replayed, eager), MODEL_TOLERANCE)
    expected = _logits(_small(bench, backend="reference"), steps)
    bench.check("the whole model against the reference", _error(replayed, expected), MODEL_TOLERANCE)


def determinism(bench: Bench) -> None:
    long, worker = bench.sizes.checked_prompt, _small(bench, deterministic=True)
    alone = _logits(worker, [[long], [1], [1]])
    crowded = [[long // 3, 3, 0], [long - long // 3 - 1, 1, 2], [1, 1, 1], [1, 4, 0], [1, 0, 1]]
    in_a_crowd = _logits(worker, crowded)
    bench.check("deterministic, chunked in a crowd against alone", _error(in_a_crowd, alone), 0)
    one, two = (_tokens(bench, worker, async_scheduling=each) for each in (False, True))
    bench.check("deterministic, answers that two steps in flight change", sum(one[key] != two[key] for key in one), 0)
    del worker
    eager = _logits(_small(bench, deterministic=True, enforce_eager=True), crowded)
    bench.check("deterministic, graph replay against eager", _error(in_a_crowd, eager), 0)


def _tokens(bench: Bench, worker: Worker, **knobs: object) -> dict[str, list[int]]:
    core, tokens = bench.core(worker, max_num_seqs=4, **knobs), {str(seed): [] for seed in range(6)}
    for seed in range(6):
        sampling = Sampling(temperature=seed % 3 / 2, top_k=20 * (seed % 2), top_p=0.9, seed=seed)
        core.handle(NewRequest(str(seed), [seed] * (1 + seed), 1 + bench.sizes.steps // (1 + seed), sampling))
    while core.has_work:
        for new in core.step():
            tokens[new.request_id] += new.token_ids
    return tokens
