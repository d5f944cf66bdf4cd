"""What the parts of gpu.py share: the sizes, the card's measured limits, and engines."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tune.engine.config.schema import DeviceConfig, EngineConfig
from tune.engine.core.loop import Core
from tune.engine.executor.inline import InlineExecutor
from tune.engine.models import families
from tune.engine.worker.start.backends import create_backend
from tune.engine.worker.start.startup import start_worker
from tune.engine.worker.worker import Worker
from tune.kernels.gpu.selfcheck_parts import SAMPLE_PARTS, Part
from tune.kernels.interface import Ops
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.samples import SAMPLE_FORMATS


@dataclass(frozen=True)
class Sizes:
    prefill: int = 2048
    decodes: tuple[tuple[int, int], ...] = ((1, 256), (1, 32768), (64, 512), (256, 512))  # requests, context
    steps: int = 64
    checked_prompt: int = 704  # one of the capture sizes
    other_head_sizes: tuple[int, ...] = (32, 64, 80, 96, 256, 512)
    parts: tuple[tuple[str, Part], ...] = tuple(SAMPLE_PARTS.items())
    formats: tuple[WeightFormat, ...] = SAMPLE_FORMATS
    timed_rows: tuple[int, ...] = (1, 64, 2048)  # of a quantized matmul
    streamed_bytes: int = 4 << 30
    square: int = 8192
    repeats: int = 20


class Bench:
    def __init__(self, model: dict[str, Any], sizes: Sizes) -> None:
        self.model, self.spec, self.sizes = model, families.read(model), sizes
        self.attention = self.spec.layers[0].attention
        self.device: Any = self.ops().device
        self.failed: list[str] = []
        self.tokens_per_s: dict[str, float] = {}  # the default engine's, by job

    def ops(self, **settings: Any) -> Ops:
        return create_backend(DeviceConfig(type="cuda", **settings), torch.bfloat16, [])

    def config(self, **knobs: Any) -> EngineConfig:
        limits = {
            "max_num_seqs": max(4, *(n for n, _ in self.sizes.decodes)),
            "max_num_batched_tokens": self.sizes.prefill,
        }
        given = {"device": "cuda", "load_format": "dummy", "config": self.model, "prefix_caching": False}
        return EngineConfig.of("llama8b", given | limits | knobs)

    def worker(self, **knobs: Any) -> Worker:
        return start_worker(self.config(**knobs), None, lambda _: None)

    def core(self, worker: Worker, **knobs: Any) -> Core:
        config = self.config(**knobs)
        return Core(config, InlineExecutor(worker, config.device))

    def check(self, name: str, error: float, tolerance: float) -> None:
        print(f"{'ok  ' if error <= tolerance else 'FAIL'} {name}: {error:.2g} (at most {tolerance:g})", flush=True)
        if not error <= tolerance:
            self.failed.append(name)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device.place)

    def seconds(self, work: Callable[[], object], rounds: int = 3) -> float:
        """Returns the median, after a round to warm up."""
        times = []
        for _ in range(1 + rounds):
            torch.cuda.synchronize()
            start = time.perf_counter()
            work()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def device_seconds(self, op: Callable[[], torch.Tensor]) -> float:
        """Times a graph of the op, so that no launch from Python counts."""

        def repeated(count: int) -> torch.Tensor:
            for _ in range(count):
                result = op()
            return result

        replay = self.device.record(repeated, [self.sizes.repeats])
        return self.seconds(lambda: replay(self.sizes.repeats)) / self.sizes.repeats

    @functools.cached_property
    def limits(self) -> tuple[float, float]:
        """Bytes a second, by the better of copying and summing; and operations a second in a large product."""
        size, square = self.sizes.streamed_bytes, self.sizes.square
        (source, target), (a, b) = self.random(2, size // 4), self.random(2, square, square)
        floats = torch.randn(size // 4, device=self.device.place)
        bandwidth = size / min(self.device_seconds(lambda: target.copy_(source)), self.device_seconds(floats.sum))
        rate = 2 * square**3 / self.device_seconds(lambda: a @ b.T)
        print(f"The card moves {bandwidth / 1e9:.0f} GB/s and multiplies at {rate / 1e12:.0f} TFLOP/s.")
        return bandwidth, rate

    def shares(self, seconds: float, moved_bytes: float, operations: float) -> str:
        bandwidth, rate = self.limits
        moving, multiplying = moved_bytes / seconds / bandwidth, operations / seconds / rate
        return f"{moving:.0%} of the bandwidth, {multiplying:.0%} of the matmul rate"
