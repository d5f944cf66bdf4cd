"""From a config to a warm worker: resolves every `auto`, loads the weights and sizes the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.footprint import CacheSize, Footprint
from tune.engine.models import hub
from tune.engine.models.llama import Llama, LlamaShape
from tune.engine.placement import check_backend
from tune.engine.protocol import EngineInfo, GpuMemory
from tune.engine.speculative import files
from tune.engine.worker import gpu_start
from tune.engine.worker.assembly import Report, Worker, assemble, load_draft, load_llama
from tune.engine.worker.backends import create_backend
from tune.engine.worker.drafters import Heads
from tune.engine.worker.rehearsal import rehearse, warm_up
from tune.kernels import host
from tune.kernels.gpu.cuda import Cuda
from tune.kernels.interface import NoKernel, Ops

# For what a trial cannot see: the rounding of each layer's cache, and memory that torch holds in pieces too small.
_MARGIN_BYTES = 256 << 20

_Models = tuple[Llama, Llama | Heads | None]  # the target, and what drafts for it


@dataclass(frozen=True)
class _Start:
    config: EngineConfig
    folder: Path | None
    shape: LlamaShape
    footprint: Footprint
    ops: Ops
    notes: list[str]
    report: Report
    taps: Sequence[int]

    def on_cpu(self) -> Worker:
        self.footprint.check_model(host.available_memory_bytes())
        models = self._load()
        self.report("Warming up")
        warm_up(worker := self._worker(models, self.footprint.cache(host.available_memory_bytes())))
        return worker

    def on_gpu(self, gpu: Cuda) -> Worker:
        """A trial worker with a cache of one block shows what all else takes, graphs included."""
        footprint, advice = self.footprint, gpu_start.Advice(self.config)
        with gpu_start.explained("starting", advice.others):
            gpu.give_back()
            free_bytes, total_bytes = gpu.memory_bytes()
            footprint.check_model(free_bytes)
            self.report("Compiling and checking the kernels")
            gpu_start.check_kernels(self.ops, self.shape, self.config.cache.block_size)
        with gpu_start.explained("loading the weights", advice.weights):
            models = self._load()
        gpu.give_back()
        self.report("Measuring the largest step")
        with gpu_start.explained("running the largest step", advice.step):
            trial = self._worker(models, CacheSize(1, 0, 0, footprint.context_len, ()))
            rehearse(trial, self.config)
        memory = GpuMemory(gpu.index, total_bytes, free_bytes, free_bytes - gpu.memory_bytes()[0] + _MARGIN_BYTES)
        del trial
        gpu.give_back()
        self.report("Warming up")
        with gpu_start.explained("making the KV cache", advice.cache):
            worker = self._worker(models, footprint.cache_on_gpu(memory), memory)
            rehearse(worker, self.config)  # so that it holds all its memory from the start
        return worker

    def _load(self) -> _Models:
        if is_dummy := self.config.model.load_format == "dummy":
            self.notes.append("The weights are random (model.load_format=dummy), so the output is noise.")
        target = load_llama(self.shape, self.ops, None if is_dummy else self.folder, self.report)
        if not self.footprint.draft:
            return target, None
        self.report("Loading the draft's weights")
        return target, load_draft(self.config, self.footprint.draft, self.ops, target)

    def _worker(self, models: _Models, cache: CacheSize, gpu: GpuMemory | None = None) -> Worker:
        info = EngineInfo(
            backend=self.ops.description,
            dtype=self.footprint.dtype + " with int8 weights" * self.footprint.is_int8,
            vocab_size=self.shape.vocab_size,
            max_model_len=cache.max_model_len,
            num_blocks=cache.num_blocks,
            block_size=self.config.cache.block_size,
            cache_bytes=cache.size_bytes,
            notes=(*self.notes, *cache.notes),
            gpu=gpu,
        )
        return assemble(self.config, info, self.ops, *models, self.taps)


def start_worker(config: EngineConfig, folder: Path | None, report: Report, taps: Sequence[int] = ()) -> Worker:
    """`taps` are layers whose input the runner should keep, if no heads choose others."""
    shape, notes = LlamaShape.from_config(hub.read_config(config.model, folder)), list[str]()
    footprint = Footprint(config, shape, files.read(config, shape, folder, weights=True))
    check_backend(config, footprint.dtype, shape.head_size)
    ops = create_backend(config.device, getattr(torch, footprint.dtype), footprint.is_int8, notes)
    start = _Start(config, folder, shape, footprint, ops, notes, report, taps)
    try:
        with ops.device.current():
            return start.on_gpu(ops.device) if isinstance(ops.device, Cuda) else start.on_cpu()
    except NoKernel as error:
        raise ConfigError(f"{error}. device.backend=reference runs any shape.") from error
