"""`tune bench sweep --batch`: the time of a decode step against the batch size, beside the roofline."""

import contextlib
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tune.engine import LLM
from tune.engine.errors import ConfigError
from tune.engine.models.loading import hub
from tune.engine.protocol import Abort, Chunk, NewRequest, StepWork
from tune.engine.worker.backends import create_backend
from tune.kernels import host
from tune.kernels.interface import Ops
from tune.tuner.bench.offline import start_engine
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.terminal import progress_bar, say
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

_STEPS = 16
_SATURATED = 0.9  # of the highest throughput
_STREAMED_BYTES = 1 << 30  # more than any cache
_PRODUCT_ON_CPU, _PRODUCT_ON_GPU = (384, 2048, 512), (4096, 8192, 4096)  # rows, outputs, inputs


@dataclass(frozen=True)
class Roofline:
    """The best that the backend's matmul does here: reading weights for one row, and multiplying cached ones."""

    bytes_per_second: float
    operations_per_second: float

    @classmethod
    def measure(cls, ops: Ops, weight_bytes: int) -> "Roofline":
        outputs = min(_STREAMED_BYTES, host.available_memory_bytes() // 8) // (4096 * weight_bytes)
        product = _PRODUCT_ON_GPU if ops.device.is_queued else _PRODUCT_ON_CPU
        read_s, multiply_s = _matmul_s(ops, 1, outputs, 4096), _matmul_s(ops, *product)
        return cls(outputs * 4096 * weight_bytes / read_s, 2 * math.prod(product) / multiply_s)


def _matmul_s(ops: Ops, rows: int, outputs: int, inputs: int) -> float:
    weight = torch.randn(outputs + inputs).to(ops.dtype).as_strided((outputs, inputs), (1, 1))
    repeats, best = 16 if ops.device.is_queued else 1, math.inf  # waiting for a GPU takes as long as a small product
    with ops.device.current():
        x = ops.rms_norm(ops.vector(torch.randn(rows, inputs)), ops.vector(torch.ones(inputs)), 1e-5)
        matrix = ops.matrix([weight])
        run = ops.capture(lambda count: ops.linear(x[:count], matrix), rows, [rows])
        end = time.perf_counter() + 1
        while (start := time.perf_counter()) < end:
            for _ in range(repeats):
                run(rows)
            ops.device.fetch([])()
            best = min(best, (time.perf_counter() - start) / repeats)
    return best


def _step_s(llm: LLM, batch: int, context_len: int) -> float:
    """Prompts go in one at a time while nothing decodes, and then return together through the prefix cache."""
    core, maker = llm.core, Prompts(llm.info.vocab_size)
    prompts: list[Any] = [maker.make(Sample(context_len, 1)) for _ in range(batch)]
    for index, prompt in enumerate(prompts):
        core.obey(NewRequest(str(index), prompt, 1))
    while core.has_work:
        core.step()
    seconds = []
    for index, prompt in enumerate(prompts):
        core.obey(NewRequest(str(index), prompt, 2 * _STEPS))
    begun = set[str]()
    while len(begun) < batch:
        begun.update(new.request_id for new in core.step())
    for _ in range(_STEPS):
        start, tokens = time.perf_counter(), 0
        while tokens < batch and core.has_work:  # in a pipeline, a step has only its share
            tokens += len(core.step())
        seconds.append((time.perf_counter() - start) * batch / max(tokens, 1))
    for index in range(batch):
        core.obey(Abort(str(index)))
    return statistics.median(seconds)


def batch_sweep(recipe: Recipe, sizes: Sequence[int]) -> dict[str, Any]:
    """Speculation is off, or the size of a step would not be that of the batch."""
    context_len, largest = recipe.workload.input_len, max(sizes)
    limits = {"max_num_seqs": largest, "max_num_batched_tokens": max(512, 16 * largest), "block_size": 16}
    llm = start_engine(
        recipe.engine, speculative_config=None, prefix_caching=True, long_prefill_token_threshold=0, **limits
    )
    info, length = llm.info, context_len + 2 * _STEPS
    if (
        length > info.max_model_len
        or (largest + 1) * -(-length // info.block_size) * info.groups.count > info.num_blocks
    ):
        raise ConfigError(f"{largest} requests of {length} tokens do not fit the context or the KV cache")

    say("Measuring the roofline")
    shape = hub.architecture(recipe.model, hub.locate(recipe.model))
    dtype, int8 = getattr(torch, info.dtype.split()[0]), recipe.model.quantization == "int8"
    weight_bytes = 1 if int8 else dtype.itemsize
    roofline = Roofline.measure(create_backend(recipe.device, dtype, int8, []), weight_bytes)
    keys = StepWork.of([Chunk(0, context_len + _STEPS // 2 - 1, [0], 1, 0, [], None)], info.groups).keys
    kv_bytes = keys * info.cache_bytes / info.cache_tokens

    def weights(tokens: int) -> int:
        """Those that a step reads: the head, but not the embedding, and the chosen experts."""
        return shape.parameters_of(range(shape.layers), tokens) + shape.vocab_size * shape.width

    points = []
    with contextlib.suppress(KeyboardInterrupt), progress_bar("Batch sizes", len(sizes)) as tick:
        for batch in sizes:
            step_s = _step_s(llm, batch, context_len)
            points.append(
                {
                    "batch_size": batch,
                    "step_ms": step_s * 1e3,
                    "output_throughput": batch / step_s,
                    "memory_bound_ms": (weights(batch) * weight_bytes + batch * kv_bytes)
                    / roofline.bytes_per_second
                    * 1e3,
                    "compute_bound_ms": 2 * weights(1) * batch / roofline.operations_per_second * 1e3,
                }
            )
            tick()
    if not points:
        raise KeyboardInterrupt
    enough = _SATURATED * max(point["output_throughput"] for point in points)
    return {
        "context_len": context_len,
        **vars(roofline),
        "ridge_batch_size": weight_bytes * roofline.operations_per_second / (2 * roofline.bytes_per_second),
        "saturation_batch_size": next(point["batch_size"] for point in points if point["output_throughput"] >= enough),
        "points": points,
        "interrupted": len(points) < len(sizes),
    }
