"""What a recipe would take of this machine, without loading any weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from tune.engine.errors import NotEnoughMemory
from tune.engine.footprint import CacheSize, Footprint
from tune.engine.knobs import format_bytes
from tune.engine.models import hub
from tune.engine.models.dimensions import Dimensions
from tune.engine.placement import check_backend, choose_gpu
from tune.engine.protocol import EngineInfo, GpuMemory
from tune.engine.speculative import files
from tune.kernels import host
from tune.kernels.gpu import driver
from tune.kernels.gpu.driver import Gpu
from tune.tuner.deploy.control import Process, Status
from tune.tuner.recipe.schema import Recipe

# Python with torch or transformers, less the libraries' own pages, which the system can drop and read again.
_PROCESS_BYTES = 400 << 20
_GPU_BYTES = 512 << 20  # for graphs, kernels and the engine's margin


@dataclass(frozen=True)
class Layout:
    footprint: Footprint
    cache: CacheSize
    overhead_bytes: int
    available_bytes: int  # right now
    held_bytes: int  # by the deployment that it would replace
    threads: int
    gpu: Gpu | None = None  # if there is one, all the memory above is its own
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None, replaced: Status | None = None) -> Self:
        """Raises if the recipe cannot fit, even with the memory of the deployment that it replaces."""
        dimensions, notes = Dimensions.read(hub.read_config(recipe.model, folder)), list[str]()
        footprint = Footprint(recipe.engine, dimensions, files.read(recipe, dimensions, folder, weights=False))
        check_backend(recipe, footprint.dtype, footprint.dimensions.head_size)
        threads = host.usable_cores() if recipe.device.threads == "auto" else recipe.device.threads
        if gpu := choose_gpu(recipe.device, notes):
            return cls(footprint, *_on_gpu(footprint, gpu, replaced.info if replaced else None), threads, gpu)
        return cls(footprint, *_on_cpu(footprint, replaced.processes if replaced else ()), threads, None, notes)

    @property
    def total_bytes(self) -> int:
        return self.footprint.weight_bytes + self.cache.size_bytes + self.overhead_bytes

    @property
    def fits_beside(self) -> bool:
        return self.total_bytes <= self.available_bytes

    def requests_of(self, tokens: int) -> int:
        """Returns how many of that length the cache holds at once."""
        blocks = -(-tokens // self.footprint.config.cache.block_size)
        return self.cache.num_blocks // blocks if tokens <= self.cache.max_model_len else 0


def _on_cpu(footprint: Footprint, replaced: Sequence[Process]) -> tuple[CacheSize, int, int, int]:
    available, held = host.available_memory_bytes(), sum(_held_bytes(each.pid) for each in replaced)
    overhead = _PROCESS_BYTES + footprint.buffer_bytes
    if overhead >= available + held:
        raise NotEnoughMemory(
            f"the processes and their buffers need {format_bytes(overhead)}, and {format_bytes(available + held)} "
            "of memory is available. Free some, or lower scheduler.max_num_batched_tokens and max_num_seqs."
        )
    footprint.check_model(available + held - overhead)
    return footprint.cache(available + held - overhead - footprint.weight_bytes), overhead, available, held


def _on_gpu(footprint: Footprint, gpu: Gpu, replaced: EngineInfo | None) -> tuple[CacheSize, int, int, int]:
    """The overhead is an estimate, which the engine replaces with a measurement."""
    available, overhead, held = driver.free_bytes(gpu), _GPU_BYTES + 2 * footprint.buffer_bytes, 0
    if replaced and replaced.gpu and replaced.gpu.index == gpu.index:
        held = min(replaced.cache_bytes + replaced.gpu.beside_cache_bytes, gpu.total_bytes - available)
    footprint.check_model(available + held)
    memory = GpuMemory(gpu.index, gpu.total_bytes, available + held, footprint.weight_bytes + overhead)
    return footprint.cache_on_gpu(memory), overhead, available, held


def _held_bytes(pid: int) -> int:
    """What the system gets back when the process ends. Mapped files count as available already."""
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0
