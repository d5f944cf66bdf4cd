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
from tune.kernels import host
from tune.tuner.deploy.control import Process
from tune.tuner.recipe.schema import Recipe

# Python with torch or transformers, less the libraries' own pages, which the system can drop and read again.
_PROCESS_BYTES = 400 << 20


@dataclass(frozen=True)
class Layout:
    footprint: Footprint
    cache: CacheSize
    overhead_bytes: int
    available_bytes: int  # right now
    held_bytes: int  # by the deployment that it would replace
    threads: int

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None, replaced: Sequence[Process] = ()) -> Self:
        """Raises if the recipe cannot fit, even with the memory of the processes that it replaces."""
        footprint = Footprint(recipe.engine, Dimensions.read(hub.read_config(recipe.model, folder)))
        available, held = host.available_memory_bytes(), sum(_held_bytes(each.pid) for each in replaced)
        overhead = _PROCESS_BYTES + footprint.buffer_bytes
        if overhead >= available + held:
            raise NotEnoughMemory(
                f"the processes and their buffers need {format_bytes(overhead)}, and {format_bytes(available + held)} "
                "of memory is available. Free some, or lower scheduler.max_num_batched_tokens and max_num_seqs."
            )
        footprint.check_model(available + held - overhead)
        cache = footprint.cache(available + held - overhead - footprint.weight_bytes)
        threads = host.usable_cores() if recipe.device.threads == "auto" else recipe.device.threads
        return cls(footprint, cache, overhead, available, held, threads)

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


def _held_bytes(pid: int) -> int:
    """What the system gets back when the process ends. Mapped files count as available already."""
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0
