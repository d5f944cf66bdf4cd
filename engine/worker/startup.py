"""From a config to a warm runner: resolves every `auto`, loads the weights and sizes the cache."""

from collections.abc import Callable
from pathlib import Path

import torch

from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.footprint import Footprint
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
    footprint = Footprint(config, shape)
    footprint.check_model(host.available_memory_bytes())
    dtype: torch.dtype = getattr(torch, footprint.dtype)

    ops = create_backend(config.device, dtype, footprint.is_int8, notes)
    if settings.load_format == "dummy" or folder is None:
        notes.append("The weights are random (model.load_format=dummy), so the output is noise.")
        model = Llama(shape, ops, RandomWeights(dtype, shape.parameters, report))
    else:
        model = Llama(shape, ops, Checkpoint(folder, shape.parameters, report))

    cache = footprint.cache(host.available_memory_bytes())
    info = EngineInfo(
        backend=ops.description,
        dtype=footprint.dtype + " with int8 weights" * footprint.is_int8,
        vocab_size=shape.vocab_size,
        max_model_len=cache.max_model_len,
        num_blocks=cache.num_blocks,
        block_size=config.cache.block_size,
        cache_bytes=cache.size_bytes,
        notes=(*notes, *cache.notes),
    )
    report("Warming up")
    try:
        runner = ModelRunner(config, info, model, ops)
    except ValueError as error:  # a shape that this backend has no kernel for
        raise ConfigError(f"{error}. device.backend=reference runs any shape.") from error
    runner.warm_up()
    return runner
