"""Loads the target and what drafts for it, and puts their runners together over a cache of some size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.models import eagle, medusa
from tune.engine.models.llama import Llama, LlamaShape
from tune.engine.models.weights import Checkpoint, RandomWeights
from tune.engine.protocol import Drafter, EngineInfo
from tune.engine.speculative.files import HEAD_FILES, DraftFiles
from tune.engine.worker.drafters import Heads, HeadsDrafter, ModelDrafter
from tune.engine.worker.rejection import Rejection
from tune.engine.worker.runner import ModelRunner
from tune.kernels.interface import Ops

Report = Callable[[str], None]


@dataclass(frozen=True)
class Worker:
    runner: ModelRunner
    drafter: Drafter | None = None
    draft_context_len: int = 0


def load_llama(shape: LlamaShape, ops: Ops, folder: Path | None, report: Report) -> Llama:
    """Without a folder, the weights are random."""
    if folder:
        return Llama(shape, ops, Checkpoint(folder, shape.parameters, report))
    return Llama(shape, ops, RandomWeights(ops.dtype, ops.device.place, shape.parameters, report))


def load_draft(config: EngineConfig, files: DraftFiles, ops: Ops, target: Llama) -> Llama | Heads:
    settings, folder = config.speculative, files.folder
    try:
        if settings.method == "draft":
            is_real = config.model.load_format != "dummy"
            return load_llama(LlamaShape.from_config(files.config), ops, folder if is_real else None, lambda _: None)
        file = next(folder / name for name in HEAD_FILES if (folder / name).is_file())
        rename = eagle.rename if settings.method == "eagle" else medusa.rename
        weights = Checkpoint(folder, files.parameters, lambda _: None, [file], rename)
        if settings.method == "eagle":
            return eagle.load(files.config, ops, weights, target)
        return medusa.Medusa(ops, weights, target, settings.most_drafts)
    except ConfigError as error:
        raise ConfigError(f"speculative.model, as {settings.method}: {error}") from None


def assemble(
    config: EngineConfig, info: EngineInfo, ops: Ops, model: Llama, draft: Llama | Heads | None, taps: Sequence[int]
) -> Worker:
    if draft is None:
        return Worker(ModelRunner(config, info, model, ops, taps))
    rejection = Rejection(config, ops, info.vocab_size) if config.speculative.rejects else None
    note, verify = (rejection.note, rejection.verify) if rejection else (None, None)
    if isinstance(draft, Llama):
        drafter = ModelDrafter(ModelRunner(config, info, draft, ops, review=note))
        return Worker(ModelRunner(config, info, model, ops, taps, verify), drafter, draft.shape.context_len)
    runner = ModelRunner(config, info, model, ops, draft.taps, verify)
    return Worker(runner, HeadsDrafter(config, draft, runner, model.shape.width, ops, note))
