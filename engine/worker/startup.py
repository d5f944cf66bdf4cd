"""From a config to a warm worker: resolves every `auto`, loads the weights and sizes the cache."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.models.drafts import files
from tune.engine.models.footprint import CacheSize, Footprint
from tune.engine.models.loading import hub, pooling
from tune.engine.models.loading.weights import as_stored
from tune.engine.models.spec.architecture import Architecture
from tune.engine.protocol import EngineInfo, GpuMemory
from tune.engine.runtime.placement import check_backend, choose_gpu
from tune.engine.worker import gpu_start
from tune.engine.worker.assembly import Loader, Models, Report, Worker, assemble
from tune.engine.worker.backends import create_backend
from tune.engine.worker.connector import connect
from tune.engine.worker.profile_run import rehearse, warm_up
from tune.engine.worker.runner import Relay
from tune.kernels import host
from tune.kernels.gpu.cuda import Cuda
from tune.kernels.interface import Alone, Group, NoKernel, Ops

# For what a trial cannot see: the rounding of each layer's cache, and memory that torch holds in pieces too small.
_MARGIN_BYTES = 256 << 20


@dataclass
class Peers:
    """What a worker knows of the others. As it stands here, it is the only one of its replica."""

    rank: int = 0  # in its replica
    neighbours: int = 1  # the workers on its machine, with itself
    notes: Sequence[str] = ()  # on sharing it
    replica: int = 0  # among those in lockstep

    def connect(self, ops: Ops) -> tuple[Group, Group, Relay | None]:
        """Returns the ranks of its stage, the same rank of the replicas in lockstep, and the way between stages."""
        return Alone(), Alone(), None

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Inside, it may have to wait for a slower one."""
        return contextlib.nullcontext()

    def agree(self, cache: CacheSize) -> CacheSize:
        """Returns the cache that all of the replica can hold."""
        return cache


@dataclass(frozen=True)
class _Start:
    config: EngineConfig
    folder: Path | None
    shape: Architecture
    draft: files.DraftFiles | None
    footprint: Footprint
    ops: Ops
    notes: list[str]
    report: Report
    taps: Sequence[int]
    peers: Peers

    def on_cpu(self) -> Worker:
        self.footprint.check_model(host.available_memory_bytes())
        models, relay = self._load()
        self.report("Warming up")
        available_bytes, is_size = host.available_memory_bytes(), self.footprint.has_stated_size
        cache = self.footprint.cache(available_bytes // (1 if is_size else self.peers.neighbours))
        warm_up(worker := self._worker(models, relay, self.peers.agree(cache)))
        return worker

    def on_gpu(self, gpu: Cuda) -> Worker:
        """A trial worker with a cache of one block shows what all else takes, graphs included."""
        footprint, advice = self.footprint, gpu_start.Advice(self.config)
        with gpu_start.explained("starting", advice.others):
            gpu.give_back()
            free_bytes, total_bytes = gpu.memory_bytes()
            footprint.check_model(free_bytes)
            self.report("Compiling and checking the kernels")
            gpu_start.check_kernels(self.ops, self.shape, self.config)
        with gpu_start.explained("loading the weights", advice.weights):
            models, relay = self._load()
        gpu.give_back()
        self.report("Measuring the largest step")
        with gpu_start.explained("running the largest step", advice.step), self.peers.waiting():
            trial = self._worker(models, relay, CacheSize(footprint.groups.count, 0, 0, footprint.context_len, ()))
            rehearse(trial, self.config)
        memory = GpuMemory(gpu.index, total_bytes, free_bytes, free_bytes - gpu.memory_bytes()[0] + _MARGIN_BYTES)
        del trial
        gpu.give_back()
        self.report("Warming up")
        with gpu_start.explained("making the KV cache", advice.cache):
            worker = self._worker(models, relay, self.peers.agree(footprint.cache_on_gpu(memory)), memory)
            rehearse(worker, self.config)  # so that it holds all its memory from the start
            warm_up(worker)
        return worker

    def connected(self, worker: Worker) -> Worker:
        """A store that is out of order is no reason not to serve."""
        if not self.config.connector:
            return worker
        mover = connect(self.config, self.folder, self.draft, self.shape, self.footprint.shard, worker, self.ops)
        if problem := mover.check():
            note, info = f"The KV store cannot be used, so its tokens are recomputed: {problem}", worker.runner.info
            worker.runner.info = msgspec.structs.replace(info, notes=(*info.notes, note))
        return replace(worker, connector=mover)

    def _load(self) -> tuple[Models, Relay | None]:
        if self.config.model.load_format == "dummy":
            self.notes.append("The weights are random (model.load_format=dummy), so the output is noise.")
        group, replicas, relay = self.peers.connect(self.ops)
        loader = Loader(self.config, self.ops, self.footprint.shard, group, replicas, self.report)
        models = loader.load(self.shape, self.folder, self.draft)
        return replace(models, taps=models.taps or self.taps), relay

    def _worker(self, models: Models, relay: Relay | None, cache: CacheSize, gpu: GpuMemory | None = None) -> Worker:
        declared = pooling.read(self.folder, self.shape, self.config.model.default_prompt)
        info = EngineInfo(
            backend=self.ops.description,
            dtype=self.footprint.dtype + " with int8 weights" * self.footprint.is_int8,
            vocab_size=self.shape.vocab_size,
            max_model_len=cache.max_model_len,
            num_blocks=cache.num_blocks,
            block_size=self.config.cache.block_size,
            cache_bytes=cache.num_blocks * self.footprint.block_bytes,
            notes=(*self.notes, *cache.notes, *pooling.notes_on(declared)),
            gpu=gpu,
            gpu_indices=(gpu.index,) if gpu else (),
            groups=self.footprint.groups,
            pooling=declared,
            width=self.shape.width,
            generates=self.shape.has_head,
            is_encoder=not self.shape.is_causal,
            short_rope_len=self.shape.rope.short_len if self.shape.rope else 0,
        )
        return assemble(self.config, info, self.ops, models, relay)


def start_worker(
    config: EngineConfig, folder: Path | None, report: Report, taps: Sequence[int] = (), peers: Peers | None = None
) -> Worker:
    """`taps` are layers whose input the runner should keep, if no heads choose others."""
    peers = peers or Peers()
    shape, notes = hub.architecture(config.model, folder), list(peers.notes)
    if folder and config.model.load_format != "dummy":
        shape = as_stored(shape, folder)
    draft = files.read(config, shape, folder, weights=True)
    is_on_gpu = choose_gpu(config.device, []) is not None
    footprint = Footprint.of_workers(config, shape, draft, is_on_gpu, peers.replica)[peers.rank]
    notes += footprint.notes
    check_backend(config, footprint.dtype, shape.head_size)
    ops = create_backend(config.device, getattr(torch, footprint.dtype), footprint.is_int8, notes)
    start = _Start(config, folder, shape, draft, footprint, ops, notes, report, taps, peers)
    try:
        with ops.device.current():
            return start.connected(start.on_gpu(ops.device) if isinstance(ops.device, Cuda) else start.on_cpu())
    except NoKernel as error:
        raise ConfigError(f"{error}. device.backend=reference runs any shape.") from error
