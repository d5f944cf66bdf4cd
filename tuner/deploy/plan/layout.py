"""What a recipe would take of this machine, without loading any weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tune.engine.config.knobs import format_bytes
from tune.engine.errors import NotEnoughMemory
from tune.engine.kv_cache.memory import GpuMemory
from tune.engine.models.drafts import files
from tune.engine.models.footprint import CacheSize, Footprint
from tune.engine.models.loading import hub, pooling
from tune.engine.protocol import EngineInfo
from tune.engine.runtime.nodes import places
from tune.engine.runtime.placement import check_backend, choose_gpu, placement_of, would_use_gpu
from tune.kernels import host
from tune.kernels.gpu import driver
from tune.kernels.gpu.driver import Gpu
from tune.tuner.deploy.registry.control import Process, Status
from tune.tuner.recipe.schema import Recipe

# Python with torch or transformers, less the libraries' own pages, which the system can drop and read again.
PROCESS_BYTES = 400 << 20
_GPU_BYTES = 512 << 20  # for graphs, kernels and the engine's margin


def footprints_of(recipe: Recipe, folder: Path | None, is_on_gpu: bool) -> list[list[Footprint]]:
    """By slot and worker. Raises if the model cannot be split so."""
    model = hub.model_spec(recipe.model, folder)
    pooling.read(folder, model, recipe.model.default_prompt)
    draft, config = files.read(recipe, model, folder, weights=False), recipe.engine
    if (together := config.parallel.in_lockstep) > 1:
        return [Footprint.of_workers(config, model, draft, is_on_gpu, replica) for replica in range(together)]
    kinds = {
        pool.tensor: Footprint.of_workers(config.of_slot(pool.slots[0]), model, draft, is_on_gpu)
        for pool in recipe.pools
    }
    return [kinds[shape.tensor] for shape in recipe.slots]


@dataclass(frozen=True)
class Layout:
    """On CPUs, the memory is that of all workers on this machine. On GPUs, it is that of the fullest one."""

    footprint: Footprint  # of the worker that limits the cache
    cache: CacheSize  # of that worker
    weight_bytes: int
    cache_bytes: int
    overhead_bytes: int
    available_bytes: int  # right now
    held_bytes: int  # by the deployment that it would replace
    threads: int = 0  # of each worker
    gpus: Sequence[Gpu] = ()
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None, replaced: Status | None = None) -> "Layout":
        """Raises if the recipe cannot fit, even with the memory of the deployment that it replaces."""
        footprints, notes = footprints_of(recipe, folder, would_use_gpu(recipe.device)), list[str]()
        check_backend(recipe, footprints[0][0].dtype, footprints[0][0].spec)
        here = [
            (footprint, placement_of(footprint.config, place.seat))
            for own, replica in zip(footprints, places(recipe.slots, recipe.cluster.nodes), strict=True)
            for footprint, place in zip(own, replica, strict=True)
            if not place.node
        ]
        if gpus := [gpu for _, each in here if (gpu := choose_gpu(each.config.device, notes))]:
            old = replaced.info if replaced else None
            each_gpu = [_on_gpu(footprint, gpu, old) for (footprint, _), gpu in zip(here, gpus, strict=True)]
            return replace(min(each_gpu, key=lambda each: each.cache.num_blocks), gpus=gpus)
        first = here[0][1]
        threads = host.usable_cores() if first.config.device.threads == "auto" else first.config.device.threads
        layout = _on_cpu(
            [footprint for footprint, _ in here], store_bytes(recipe), replaced.processes if replaced else ()
        )
        return replace(layout, threads=threads, notes=[*dict.fromkeys(notes), *first.notes])

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.overhead_bytes

    @property
    def fits_beside(self) -> bool:
        return self.total_bytes <= self.available_bytes

    def requests_of(self, tokens: int) -> int:
        """Returns how many of that length a replica's cache holds at once."""
        blocks = self.footprint.groups.blocks_for(tokens, self.footprint.config.cache.block_size)
        return self.cache.num_blocks // blocks if tokens <= self.cache.max_model_len else 0


def store_bytes(recipe: Recipe) -> int:
    """Of the head's memory."""
    return recipe.kv_store.max_bytes * recipe.needs_own_store


def _on_cpu(workers: list[Footprint], store: int, replaced: Sequence[Process]) -> Layout:
    available, held = host.available_memory_bytes(), sum(_held_bytes(each.pid) for each in replaced if not each.host)
    overhead, weights = (
        store + sum(PROCESS_BYTES + each.buffer_bytes for each in workers),
        sum(each.weight_bytes for each in workers),
    )
    if overhead >= available + held:
        raise NotEnoughMemory(
            f"the processes and their buffers need {format_bytes(overhead)}, and {format_bytes(available + held)} "
            "of memory is available. Free some, or lower scheduler.max_num_batched_tokens and max_num_seqs."
            + f" kv_store.max_size takes {format_bytes(store)} of that."
            * bool(store)
        )
    workers[0].check_model(available + held - overhead, weights)
    largest = max(workers, key=lambda each: each.block_bytes)
    cache = largest.cache((available + held - overhead - weights) // len(workers))
    # By tensor size, the block that limits a replica's cache.
    widest = {each.shard.ranks: each.block_bytes for each in sorted(workers, key=lambda each: each.block_bytes)}
    caches = sum(cache.size_bytes // widest[each.shard.ranks] * each.block_bytes for each in workers)
    return Layout(largest, cache, weights, caches, overhead, available, held)


def _on_gpu(footprint: Footprint, gpu: Gpu, replaced: EngineInfo | None) -> Layout:
    """The overhead is an estimate, which the engine replaces with a measurement."""
    available, overhead, held = driver.free_bytes(gpu), _GPU_BYTES + 2 * footprint.buffer_bytes, 0
    if replaced and replaced.gpu and gpu.index in (replaced.gpu.index, *replaced.gpu_indices):
        held = min(replaced.cache_bytes + replaced.gpu.beside_cache_bytes, gpu.total_bytes - available)
    footprint.check_model(available + held)
    cache = footprint.cache_on_gpu(
        GpuMemory(gpu.index, gpu.total_bytes, available + held, footprint.weight_bytes + overhead)
    )
    return Layout(footprint, cache, footprint.weight_bytes, cache.size_bytes, overhead, available, held)


def _held_bytes(pid: int) -> int:
    """What the system gets back when the process ends. Mapped files count as available already."""
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0
