"""The least time that a job can take on this machine. Run alone, it prints the machine's limits."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import Job

from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.shard import Shard
from tune.engine.runtime.placement import native_level
from tune.kernels import host
from tune.kernels.cpu import _native

_ARCHITECTURES = {"auto": "native", "avx2": "x86-64-v3"}


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes a second
    float_peak: float  # operations a second, of the instruction that 16-bit models use here
    int8_peak: float

    def __str__(self) -> str:
        return (
            f"{self.bandwidth / 1e9:.1f} GB/s read, {self.float_peak / 1e9:.0f} GFLOP/s at 16 bits, "
            f"{self.int8_peak / 1e9:.0f} GOP/s at 8 bits"
        )

    def least_seconds(self, spec: ModelSpec, job: Job, bytes_per_weight: float, is_integer: bool) -> float:
        """Each step takes the longer of its reads and its arithmetic: one step for the prompts, then the decodes."""
        peak = self.int8_peak if is_integer else self.float_peak
        head = spec.vocab_size * spec.hidden_size
        body = spec.layer_weights()
        mixers = [layer.attention for layer in spec.layers]
        query_size = sum(mixer.heads * mixer.head_size for mixer in mixers)
        token_bytes = sum(cache.page_bytes(1) for cache in spec.cache_specs("bfloat16", Shard()))

        def step(tokens: int, context: float) -> float:
            kv_bytes = job.at_once * context * token_bytes
            # Only the tokens that sample go through the last layer.
            whole_passes = tokens - (tokens - job.at_once) / len(spec.layers)
            matmuls = 2 * (whole_passes * body + job.at_once * head) / peak
            attention = 4 * whole_passes * context * query_size / self.float_peak
            return max(((body + head) * bytes_per_weight + kv_bytes) / self.bandwidth, matmuls + attention)

        decodes = sum(step(job.at_once, job.input_len + i) for i in range(1, job.output_len))
        return job.requests / job.at_once * (step(job.at_once * job.input_len, job.input_len / 2) + decodes)


def bfloat16_bytes(isa: str = "auto") -> float:
    """Returns the bytes that are really read for a bfloat16 weight. Compact ones also have tables and patches."""
    return 1.52 if _native.Device(native_level(isa), 1).prefers_compact else 2


@functools.cache
def _program(isa: str) -> Path:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    program = Path(folder, "roofline")
    flags = ["-std=c++20", "-O3", "-ffp-contract=fast", "-pthread", f"-march={_ARCHITECTURES[isa]}"]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    return program


def measure(isa: str = "auto") -> Roofline:
    found = json.loads(subprocess.check_output([_program(isa), str(host.usable_cores())]))
    if amx := found.get("amx"):
        return Roofline(found["bandwidth"], amx, 2 * amx)
    return Roofline(found["bandwidth"], found.get("bfloat16", found["float"]), found.get("int8", found["float"]))


if __name__ == "__main__":
    print(measure())
