"""The timings of gpu.py. The engine's include the scheduler and all else of a step, but no HTTP."""

import functools
import random
import time
from dataclasses import replace

import torch
from gpu_bench import Bench
from torch.nn import functional

from tune.engine.core.loop import Core
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.engine.protocol import Abort, NewRequest, Sampling
from tune.kernels.gpu.selfcheck import TOLERANCE, relative_error
from tune.kernels.interface import CacheShape, TokenBatch
from tune.kernels.quantized.samples import random_weight

_GREEDY = Sampling()
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


def _work(bench: Bench, footprint: Footprint, requests: int, tokens: int, context: float) -> tuple[float, float]:
    """Returns the least bytes and operations of a step. `context` is what a token attends to, on average."""
    spec, s = bench.spec, bench.attention
    head = spec.vocab_size * spec.hidden_size
    body = spec.layer_weights()
    embedding_bytes = footprint.weight_bytes - footprint.bytes_of(replace(footprint.spec, tied=True), footprint.shard)
    token_bytes = footprint.block_bytes / footprint.config.cache.block_size
    moved = footprint.weight_bytes - embedding_bytes + requests * context * token_bytes
    return moved, 2 * (tokens * body + requests * head) + 4 * tokens * context * spec.num_layers * s.heads * s.head_size


def _prompt(bench: Bench, length: int) -> list[int]:
    return random.choices(range(bench.spec.vocab_size), k=length)


def _drain(core: Core) -> None:
    while core.has_work:
        core.step()


def _prefill(bench: Bench, core: Core) -> None:
    core.handle(NewRequest("prefill", _prompt(bench, bench.sizes.prefill), 1))
    _drain(core)


def _decode_s(bench: Bench, core: Core, requests: int, context: int, sampling: Sampling) -> tuple[float, float] | None:
    """Returns the time of a step and the mean context during those that were timed, if the cache holds the job."""
    steps, info = bench.sizes.steps, core.info
    longest = 2 * requests * context // bench.sizes.prefill + steps + 8  # the first decode while the last prefill
    if requests * (context + longest + info.block_size) > info.num_blocks * info.block_size:
        return None
    for index in range(requests):
        core.handle(NewRequest(str(index), _prompt(bench, context), longest, sampling))
    while len(core.step()) < requests:
        assert len(core.scheduler.requests) == requests
    core.step()
    start = time.perf_counter()
    produced = sum(len(core.step()) for _ in range(steps))
    seconds = (time.perf_counter() - start) / steps
    assert produced == requests * steps
    mean_context = sum(each.num_computed for each in core.scheduler.running) / requests - steps / 2
    for index in range(requests):
        core.handle(Abort(str(index)))
    _drain(core)
    return seconds, mean_context


def _measure(bench: Bench, label: str, **knobs: object) -> dict[str, float]:
    """Prints each job's speed, and returns its tokens a second."""
    _, start = bench.limits, time.perf_counter()
    core, tokens, speeds = bench.core(bench.worker(**knobs), **knobs), bench.sizes.prefill, {}
    print(f"{label}: started in {time.perf_counter() - start:.0f} s; {core.info.cache_bytes / 2**30:.1f} GiB of cache")
    config = bench.config(**knobs)
    footprint = Footprint(config=config, spec=hub.model_spec(config.model, None), is_on_gpu=True)

    def report(job: str, seconds: float, requests: int, tokens: int, context: float) -> None:
        speeds[job] = tokens / seconds
        shares = bench.shares(seconds, *_work(bench, footprint, requests, tokens, context))
        print(f"  {job}: {seconds * 1e3:.2f} ms a step, {speeds[job]:,.0f} tokens/s, {shares}", flush=True)

    report(f"prefill of {tokens}", bench.seconds(lambda: _prefill(bench, core), 7), 1, tokens, tokens / 2)
    jobs = [(*each, _GREEDY) for each in bench.sizes.decodes]
    if not knobs:
        jobs += [(*bench.sizes.decodes[i], Sampling(temperature=0.7, top_k=20, top_p=0.9)) for i in (0, -1)]
    for requests, context, sampling in jobs:
        job = f"decode of {requests} after {context}" + ", top-k and top-p" * (sampling != _GREEDY)
        if timed := _decode_s(bench, core, requests, context, sampling):
            report(job, timed[0], requests, requests, timed[1])
        else:
            print(f"  {job}: does not fit this card")
    return speeds


def engine(bench: Bench) -> None:
    bench.tokens_per_s = _measure(bench, "tune")


def variants(bench: Bench) -> None:
    for quantization in ("int8", "fp8"):
        _measure(bench, quantization, quantization=quantization)
    _measure(bench, "AWQ", config=bench.model | {"quantization_config": _AWQ})
    for dtype in ("int8", "fp8"):
        _measure(bench, f"an {dtype} cache", kv_cache_dtype=dtype)
    _measure(bench, "deterministic", deterministic=True)


def matmuls(bench: Bench) -> None:
    """The MLP's gate and up projections in each format. Even at 4 bits, an H100's L2 cache does not hold them."""
    spec, ops = bench.spec, bench.ops()
    outputs, inputs = 2 * spec.layers[0].feed_forward.intermediate_size, spec.hidden_size
    batches = [bench.random(rows, inputs) for rows in bench.sizes.timed_rows]
    wide = ops.matrix([bench.random(outputs, inputs)])
    wide_s = [bench.device_seconds(functools.partial(ops.linear, x, wide)) for x in batches]
    print(f"a matmul of {outputs} by {inputs}, against cuBLAS in bfloat16")
    for format in bench.sizes.formats:
        matrix = ops.matrix([random_weight(format, outputs, inputs, torch.Generator())])
        for x, cublas_s in zip(batches, wide_s, strict=True):
            seconds = bench.device_seconds(functools.partial(ops.linear, x, matrix))
            shares = bench.shares(seconds, outputs * inputs * format.bits_per_weight / 8, 2 * len(x) * outputs * inputs)
            speed = f"{seconds * 1e6:.0f} µs, {cublas_s / seconds:.2f}× cuBLAS's speed"
            print(f"  {format.name}, {len(x)} rows: {speed}, {shares}", flush=True)


def compiled(bench: Bench) -> None:
    _measure(bench, "compiled", compile=True)


def transformers(bench: Bench) -> None:
    """`generate` as it comes, with SDPA. A decode's time is that of a longer answer less that of one token."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(bench.device.place):
        model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(dict(bench.model)), dtype=torch.bfloat16).eval()

    def seconds(requests: int, context: int, count: int, rounds: int) -> float:
        ids = torch.randint(bench.spec.vocab_size, (requests, context), device=bench.device.place)
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return bench.seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **settings), rounds)

    def report(job: str, speed: float) -> None:
        ours = bench.tokens_per_s.get(job)
        print(f"  {job}: {speed:,.0f} tokens/s" + (f"; tune is {ours / speed:.2f}× that" if ours else ""), flush=True)

    print("transformers")
    tokens, steps = bench.sizes.prefill, bench.sizes.steps
    report(f"prefill of {tokens}", tokens / seconds(1, tokens, 1, 7))
    for requests, context in bench.sizes.decodes:
        job = f"decode of {requests} after {context}"
        try:
            report(
                job, requests * steps / (seconds(requests, context, 1 + steps, 1) - seconds(requests, context, 1, 1))
            )
        except torch.OutOfMemoryError:
            print(f"  {job}: does not fit this card")


def attention(bench: Bench) -> None:
    """One layer. SDPA reads dense keys, and ours come through a shuffled block table."""
    s, ops, place, prefill = bench.attention, bench.ops(), bench.device.place, bench.sizes.prefill
    print("attention against torch's SDPA")
    jobs = [(1, length, length) for length in (prefill, 4 * prefill)]
    for requests, context, count in jobs + [(requests, context, 1) for requests, context in bench.sizes.decodes[1:]]:
        blocks = requests * -(-context // 16)
        cache = ops.cache(CacheShape(blocks, 16, s.kv_heads, s.head_size)).normal_()
        tables = torch.randperm(blocks, device=place).int().view(requests, -1)
        positions = torch.arange(context - count, context, device=place).repeat(requests).int()
        batch = TokenBatch(positions, torch.arange(requests, device=place).repeat_interleave(count).int(), tables)
        q = bench.random(requests * count, s.heads * s.head_size)
        keys, values = cache[tables].transpose(1, 2).flatten(2, 3)[:, :, :context].chunk(2, 1)
        dense = (q.view(requests, count, s.heads, -1).transpose(1, 2), keys.contiguous(), values.contiguous())
        ours = functools.partial(ops.attention, q, cache, batch, s.head_size**-0.5)
        sdpa = functools.partial(functional.scaled_dot_product_attention, *dense, is_causal=count > 1, enable_gqa=True)
        job = f"prefill of {count}" if count > 1 else f"decode of {requests} after {context}"
        bench.check(job, relative_error(ours(), sdpa().transpose(1, 2).reshape_as(q)), TOLERANCE)
        ours_s, sdpa_s = bench.device_seconds(ours), bench.device_seconds(sdpa)
        pairs = requests * count * (context - (count - 1) / 2)
        shares = bench.shares(ours_s, 2 * keys.nbytes, 4 * pairs * s.heads * s.head_size)
        print(f"     {ours_s * 1e6:.0f} µs, {sdpa_s / ours_s:.2f}× SDPA's speed, {shares}", flush=True)
