"""The batch sweep: the time of a decode step against the batch size, beside the roofline."""

import contextlib
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from tune.engine import LLM
from tune.engine.errors import ConfigError
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.engine.models.spec.shard import Shard
from tune.engine.protocol import Abort, NewRequest
from tune.engine.steps import Chunk, Step, StepWork
from tune.engine.worker.start.backends import create_backend
from tune.tuner.bench.offline import start_engine
from tune.tuner.bench.reporter import BenchReporter
from tune.tuner.bench.roofline import Roofline
from tune.tuner.recipe.schema import Recipe
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

_TIMED_STEPS = 16
_MAX_TOKENS = 2 * _TIMED_STEPS  # so that a request which starts early still outlasts the timed steps
_BLOCK_SIZE = 16
_SATURATED_SHARE = 0.9  # of the highest throughput


def _decode_step_s(llm: LLM, batch_size: int, context_len: int) -> float:
    """Returns the median time of a step that decodes `batch_size` requests."""
    core = llm.core
    maker = Prompts(llm.info.vocab_size)
    prompts: list[Any] = [maker.make(Sample(context_len, 1)) for _ in range(batch_size)]

    # Prefill first, while nothing decodes. The prompts then hit the prefix cache, and so start decoding together.
    for index, prompt in enumerate(prompts):
        core.handle(NewRequest(str(index), prompt, 1))
    while core.has_work:
        core.step()
    for index, prompt in enumerate(prompts):
        core.handle(NewRequest(str(index), prompt, _MAX_TOKENS))
    decoding = set[str]()
    while len(decoding) < batch_size:
        decoding.update(output.request_id for output in core.step())

    times_s = []
    for _ in range(_TIMED_STEPS):
        start = time.perf_counter()
        num_tokens = 0
        while num_tokens < batch_size and core.has_work:  # in a pipeline, a step has only a share of the batch
            num_tokens += len(core.step())
        times_s.append((time.perf_counter() - start) * batch_size / max(num_tokens, 1))
    for index in range(batch_size):
        core.handle(Abort(str(index)))
    return statistics.median(times_s)


def _start_engine_for(recipe: Recipe, max_batch_size: int, reporter: BenchReporter) -> LLM:
    """Starts an engine that decodes the largest batch in one step.

    Speculation and the slo policy are off, or the size of a step would not be that of the batch.
    """
    llm = start_engine(
        recipe.engine,
        reporter,
        speculative_config=None,
        prefix_caching=True,
        policy="fcfs",
        shed=False,
        long_prefill_token_threshold=0,
        max_num_seqs=max_batch_size,
        # A prefix hit leaves up to a block of each prompt to compute.
        max_num_batched_tokens=max(512, _BLOCK_SIZE * max_batch_size),
        block_size=_BLOCK_SIZE,
    )
    info = llm.info
    length = recipe.workload.input_len + _MAX_TOKENS
    blocks_per_request = math.ceil(length / info.block_size) * info.groups.num_paged
    if info.groups.state:  # with the snapshots of its prompt and of its answer
        blocks_per_request += 3 * (info.groups.state.blocks + info.groups.num_paged)
    if length > info.max_model_len or (max_batch_size + 1) * blocks_per_request > info.num_blocks:
        raise ConfigError(f"{max_batch_size} requests of {length} tokens do not fit the context or the KV cache")
    return llm


def batch_sweep(recipe: Recipe, sizes: Sequence[int], reporter: BenchReporter) -> dict[str, Any]:
    """Times a decode step at each batch size, and works out its bounds from the roofline. Returns the result's JSON."""
    context_len = recipe.workload.input_len
    llm = _start_engine_for(recipe, max(sizes), reporter)
    info = llm.info

    reporter.note("Measuring the roofline")
    spec = hub.model_spec(recipe.model, hub.locate(recipe.model))
    footprint = Footprint(config=recipe, spec=spec, is_on_gpu=info.gpu is not None)
    bytes_per_weight = footprint.bytes_of(spec, Shard()) / spec.parameters
    narrowest = min(footprint.formats, key=lambda format: format.bits_per_weight, default=None)
    roofline = Roofline.measure(create_backend(recipe.device, getattr(torch, footprint.dtype), []), narrowest)
    # The keys that one request reads, halfway through the timed steps.
    decode = Chunk(row=0, start=context_len + _TIMED_STEPS // 2 - 1, token_ids=[0], num_logits=1)
    keys = StepWork.of(Step([decode]), info.groups).keys
    blocks = keys * info.groups.num_paged / info.block_size
    if info.groups.state:  # which a step both reads and writes
        blocks += 2 * info.groups.state.blocks
    kv_bytes = blocks * info.cache_bytes / info.num_blocks

    def weights_read(num_tokens: int) -> int:
        """Counts the weights that a step reads: with the head and the chosen experts, and without the embedding."""
        return spec.layer_weights(num_tokens) + spec.vocab_size * spec.hidden_size

    points = []
    with contextlib.suppress(KeyboardInterrupt), reporter.progress("Batch sizes", len(sizes)) as advance:
        for batch_size in sizes:
            step_s = _decode_step_s(llm, batch_size, context_len)
            bytes_read = weights_read(batch_size) * bytes_per_weight + batch_size * kv_bytes
            operations = 2 * weights_read(1) * batch_size
            point = {
                "batch_size": batch_size,
                "step_ms": step_s * 1e3,
                "output_throughput": batch_size / step_s,
                "memory_bound_ms": bytes_read / roofline.bytes_per_second * 1e3,
                "compute_bound_ms": operations / roofline.operations_per_second * 1e3,
            }
            points.append(point)
            advance()
    if not points:
        raise KeyboardInterrupt
    threshold = _SATURATED_SHARE * max(point["output_throughput"] for point in points)
    saturated = next(point for point in points if point["output_throughput"] >= threshold)
    return {
        "context_len": context_len,
        **vars(roofline),
        "ridge_batch_size": bytes_per_weight * roofline.operations_per_second / (2 * roofline.bytes_per_second),
        "saturation_batch_size": saturated["batch_size"],
        "points": points,
        "interrupted": len(points) < len(sizes),
    }
