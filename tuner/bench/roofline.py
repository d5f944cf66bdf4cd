"""Measures the roofline of a backend on this machine: its memory bandwidth and its rate of arithmetic."""

import math
import time
from dataclasses import dataclass
from typing import Self

import torch

from tune.kernels import host
from tune.kernels.interface import Ops
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.samples import random_weight

_STREAMED_BYTES = 1 << 30  # more than any cache
_STREAMED_INPUTS = 4096
# The rows, outputs and inputs of a matmul that arithmetic bounds.
_CPU_MATMUL_SHAPE = (384, 2048, 512)
_GPU_MATMUL_SHAPE = (4096, 8192, 4096)
_GPU_RUNS_PER_WAIT = 16  # waiting for a GPU takes as long as a small matmul
_TIMING_S = 1.0  # for each matmul


@dataclass(frozen=True)
class Roofline:
    """The best rates of a backend's matmul: in streaming weights for one row, and in multiplying cached ones."""

    bytes_per_second: float  # of weights at their format's size, also where the backend holds them in less
    operations_per_second: float

    @classmethod
    def measure(cls, ops: Ops, format: WeightFormat | None) -> Self:
        """Measures with weights in a format, or else in the backend's dtype."""
        bytes_per_output = int(_STREAMED_INPUTS * (format.bits_per_weight / 8 if format else ops.dtype.itemsize))
        outputs = min(_STREAMED_BYTES, host.available_memory_bytes() // 8) // bytes_per_output
        streaming_s = _best_matmul_s(ops, format, 1, outputs, _STREAMED_INPUTS)
        shape = _GPU_MATMUL_SHAPE if ops.device.is_queued else _CPU_MATMUL_SHAPE
        multiplying_s = _best_matmul_s(ops, format, *shape)
        return cls(
            bytes_per_second=outputs * bytes_per_output / streaming_s,
            operations_per_second=2 * math.prod(shape) / multiplying_s,
        )


def _best_matmul_s(ops: Ops, format: WeightFormat | None, rows: int, outputs: int, inputs: int) -> float:
    # The rows overlap in memory, which spares generating a whole matrix of random numbers.
    weight = torch.randn(outputs + inputs).to(ops.dtype).as_strided((outputs, inputs), (1, 1))
    runs_per_wait = _GPU_RUNS_PER_WAIT if ops.device.is_queued else 1
    best_s = math.inf
    with ops.device.current():
        x = ops.rms_norm(ops.vector(torch.randn(rows, inputs)), ops.vector(torch.ones(inputs)), 1e-5)
        matrix = ops.matrix([random_weight(format, outputs, inputs, torch.Generator()) if format else weight])
        run = ops.capture(lambda count: ops.linear(x[:count], matrix), rows, [rows])
        deadline = time.perf_counter() + _TIMING_S
        while time.perf_counter() < deadline:
            start = time.perf_counter()
            for _ in range(runs_per_wait):
                run(rows)
            wait_for_device = ops.device.fetch([])
            wait_for_device()
            best_s = min(best_s, (time.perf_counter() - start) / runs_per_wait)
    return best_s
