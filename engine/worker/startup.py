"""From a config to a warm runner: resolves every `auto`, loads the weights and sizes the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.footprint import CacheSize, Footprint
from tune.engine.models import hub
from tune.engine.models.llama import Llama, LlamaShape
from tune.engine.models.weights import Checkpoint, RandomWeights
from tune.engine.placement import check_backend
from tune.engine.protocol import EngineInfo, GpuMemory
from tune.engine.worker import gpu_start
from tune.engine.worker.backends import create_backend
from tune.engine.worker.rehearsal import rehearse, warm_up
from tune.engine.worker.runner import ModelRunner
from tune.kernels import host
from tune.kernels.gpu.cuda import Cuda
from tune.kernels.interface import NoKernel, Ops

# For what a trial cannot see: the rounding of each layer's cache, and memory that torch holds in pieces too small.
_MARGIN_BYTES = 256 << 20


@dataclass(frozen=True)
class _Start:
    config: EngineConfig
    folder: Path | None
    shape: LlamaShape
    footprint: Footprint
    ops: Ops
    notes: list[str]
    report: Callable[[str], None]

    def on_cpu(self) -> ModelRunner:
        self.footprint.check_model(host.available_memory_bytes())
        model = self._load()
        self.report("Warming up")
        warm_up(runner := self._runner(model, self.footprint.cache(host.available_memory_bytes())))
        return runner

    def on_gpu(self, gpu: Cuda) -> ModelRunner:
        """A trial runner with a cache of one block shows what all else takes, graphs included."""
        footprint, advice = self.footprint, gpu_start.Advice(self.config)
        with gpu_start.explained("starting", advice.others):
            gpu.give_back()
            free_bytes, total_bytes = gpu.memory_bytes()
            footprint.check_model(free_bytes)
            self.report("Compiling and checking the kernels")
            gpu_start.check_kernels(self.ops, self.shape, self.config.cache.block_size)
        with gpu_start.explained("loading the weights", advice.weights):
            model = self._load()
        gpu.give_back()
        self.report("Measuring the largest step")
        with gpu_start.explained("running the largest step", advice.step):
            trial = self._runner(model, CacheSize(1, 0, 0, footprint.context_len, ()))
            rehearse(trial, self.config.scheduler)
        memory = GpuMemory(gpu.index, total_bytes, free_bytes, free_bytes - gpu.memory_bytes()[0] + _MARGIN_BYTES)
        del trial
        gpu.give_back()
        self.report("Warming up")
        with gpu_start.explained("making the KV cache", advice.cache):
            runner = self._runner(model, footprint.cache_on_gpu(memory), memory)
            rehearse(runner, self.config.scheduler)  # so that it holds all its memory from the start
        return runner

    def _load(self) -> Llama:
        shape, ops = self.shape, self.ops
        if self.config.model.load_format != "dummy" and self.folder is not None:
            return Llama(shape, ops, Checkpoint(self.folder, shape.parameters, self.report))
        self.notes.append("The weights are random (model.load_format=dummy), so the output is noise.")
        return Llama(shape, ops, RandomWeights(ops.dtype, ops.device.place, shape.parameters, self.report))

    def _runner(self, model: Llama, cache: CacheSize, gpu: GpuMemory | None = None) -> ModelRunner:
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
        return ModelRunner(self.config, info, model, self.ops)


def start_runner(config: EngineConfig, folder: Path | None, report: Callable[[str], None]) -> ModelRunner:
    shape, notes = LlamaShape.from_config(hub.read_config(config.model, folder)), list[str]()
    footprint = Footprint(config, shape)
    check_backend(config, footprint.dtype, shape.head_size)
    ops = create_backend(config.device, getattr(torch, footprint.dtype), footprint.is_int8, notes)
    start = _Start(config, folder, shape, footprint, ops, notes, report)
    try:
        with ops.device.current():
            return start.on_gpu(ops.device) if isinstance(ops.device, Cuda) else start.on_cpu()
    except NoKernel as error:
        raise ConfigError(f"{error}. device.backend=reference runs any shape.") from error
