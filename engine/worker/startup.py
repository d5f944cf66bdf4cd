"""From a config to a warm runner: resolves every `auto`, loads the weights and sizes the cache."""

from collections.abc import Callable
from pathlib import Path

import torch

from tune.engine.config import CacheConfig, EngineConfig
from tune.engine.errors import ConfigError, NotEnoughMemory
from tune.engine.knobs import format_bytes, memory_bytes
from tune.engine.models import hub
from tune.engine.models.llama import Llama, LlamaShape
from tune.engine.models.weights import Checkpoint, RandomWeights
from tune.engine.protocol import EngineInfo
from tune.engine.worker.backends import create_backend
from tune.engine.worker.runner import ModelRunner
from tune.kernels import host


def start_runner(config: EngineConfig, folder: Path | None, report: Callable[[str], None]) -> ModelRunner:
    settings, notes = config.model, list[str]()
    shape = LlamaShape.from_config(hub.read_config(settings, folder))
    dtype: torch.dtype = shape.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    int8 = settings.quantization == "int8"
    if settings.max_model_len != "auto" and settings.max_model_len > shape.context_len:
        raise ConfigError(f"model.max_model_len is {settings.max_model_len}, but the model's is {shape.context_len}")
    weight_bytes, available = shape.parameters * (1 if int8 else dtype.itemsize), host.available_memory_bytes()
    if weight_bytes > available:
        raise NotEnoughMemory(
            f"the weights need {format_bytes(weight_bytes)}, and {format_bytes(available)} of memory is available. "
            + ("Use a smaller model." if int8 else "Use model.quantization=int8 or a smaller model.")
        )

    ops = create_backend(config.device, dtype, int8, notes)
    if settings.load_format == "dummy" or folder is None:
        notes.append("The weights are random (model.load_format=dummy), so the output is noise.")
        model = Llama(shape, ops, RandomWeights(dtype, shape.parameters, report))
    else:
        model = Llama(shape, ops, Checkpoint(folder, shape.parameters, report))

    block_bytes = 2 * shape.layers * shape.kv_heads * shape.head_size * dtype.itemsize * config.cache.block_size
    num_blocks = _count_blocks(config.cache, block_bytes)
    capacity = num_blocks * config.cache.block_size
    max_model_len = shape.context_len if settings.max_model_len == "auto" else settings.max_model_len
    if max_model_len > capacity:
        problem = f"KV cache holds {capacity} tokens, fewer than the context of {max_model_len}"
        if settings.max_model_len != "auto":
            raise ConfigError(f"the {problem}. Raise cache.memory or lower model.max_model_len.")
        notes.append(f"The {problem}; raise cache.memory to serve longer requests.")
    info = EngineInfo(
        backend=ops.description,
        dtype=str(dtype).removeprefix("torch.") + " with int8 weights" * int8,
        vocab_size=shape.vocab_size,
        max_model_len=min(max_model_len, capacity),
        num_blocks=num_blocks,
        block_size=config.cache.block_size,
        cache_bytes=num_blocks * block_bytes,
        notes=tuple(notes),
    )
    report("Warming up")
    try:
        runner = ModelRunner(config, info, model, ops)
    except ValueError as error:  # a shape that this backend has no kernel for
        raise ConfigError(f"{error}. device.backend=reference runs any shape.") from error
    runner.warm_up()
    return runner


def _count_blocks(cache: CacheConfig, block_bytes: int) -> int:
    available = host.available_memory_bytes()
    size_bytes = memory_bytes(cache.size, available)
    if size_bytes > available:
        raise NotEnoughMemory(f"cache.memory is {cache.memory}, but the weights leave only {format_bytes(available)}")
    if size_bytes < block_bytes:
        raise ConfigError(f"cache.memory={cache.memory} is {size_bytes} bytes, and one block takes {block_bytes}")
    return size_bytes // block_bytes
