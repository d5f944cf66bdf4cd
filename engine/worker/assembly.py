"""Loads the target and what drafts for it, and puts their runners together over a cache of some size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.kv_transfer.mover import Mover
from tune.engine.models import eagle, medusa
from tune.engine.models.llama import Llama, LlamaShape
from tune.engine.models.shard import Shard
from tune.engine.models.weights import Checkpoint, RandomWeights
from tune.engine.protocol import Drafter, EngineInfo
from tune.engine.speculative.files import HEAD_FILES, DraftFiles
from tune.engine.worker.drafters import Heads, HeadsDrafter, ModelDrafter
from tune.engine.worker.rejection import Rejection
from tune.engine.worker.runner import ModelRunner, Relay
from tune.kernels.interface import Group, Ops

Report = Callable[[str], None]


@dataclass(frozen=True)
class Worker:
    runner: ModelRunner
    drafter: Drafter | None = None
    connector: Mover | None = None


@dataclass(frozen=True)
class Models:
    target: Llama
    draft: Llama | Heads | None
    taps: Sequence[int]  # the target's layers whose input the draft reads


@dataclass(frozen=True)
class Loader:
    config: EngineConfig
    ops: Ops
    shard: Shard
    group: Group
    report: Report

    def load(self, shape: LlamaShape, folder: Path | None, draft: DraftFiles | None) -> Models:
        """Every stage needs to know the taps, and only the last holds the draft."""
        target = self._llama(shape, folder, self.shard, self.report)
        if not draft:
            return Models(target, None, ())
        with self._blaming_the_draft():
            is_eagle = self.config.speculative.method == "eagle"
            taps = eagle.taps_for(draft.config, self._head_weights(draft), shape) if is_eagle else ()
            return Models(target, self._draft(draft, target) if self.shard.is_last else None, taps)

    def _llama(self, shape: LlamaShape, folder: Path | None, shard: Shard, report: Report) -> Llama:
        parameters = replace(shard, rank=0, ranks=1).parameters(shape)
        weights = (
            Checkpoint(folder, parameters, report)
            if folder and self.config.model.load_format != "dummy"
            else RandomWeights(self.ops.dtype, self.ops.device.place, parameters, report)
        )
        return Llama(shape, self.ops, weights.sharded(shard, self.group))

    def _draft(self, files: DraftFiles, target: Llama) -> Llama | Heads:
        self.report("Loading the draft's weights")
        if (settings := self.config.speculative).method == "draft":
            return self._llama(LlamaShape.from_config(files.config), files.folder, self.shard.of_draft, lambda _: None)
        if settings.method == "eagle":
            return eagle.load(files.config, self.ops, self._head_weights(files), target)
        return medusa.Medusa(self.ops, self._head_weights(files), target, settings.most_drafts)

    def _head_weights(self, files: DraftFiles) -> Checkpoint:
        file = next(files.folder / name for name in HEAD_FILES if (files.folder / name).is_file())
        rename = eagle.rename if self.config.speculative.method == "eagle" else medusa.rename
        weights = Checkpoint(files.folder, files.parameters, lambda _: None, [file], rename)
        return weights.sharded(self.shard.of_draft, self.group)

    @contextmanager
    def _blaming_the_draft(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"speculative.model, as {self.config.speculative.method}: {error}") from None


def assemble(config: EngineConfig, info: EngineInfo, ops: Ops, models: Models, relay: Relay | None) -> Worker:
    draft = models.draft
    rejection = Rejection(config, ops, info.vocab_size) if draft and config.speculative.rejects else None
    note, verify = (rejection.note, rejection.verify) if rejection else (None, None)
    runner = ModelRunner(config, info, models.target, ops, models.taps, verify, relay)
    if isinstance(draft, Llama):
        return Worker(runner, ModelDrafter(ModelRunner(config, info, draft, ops, review=note), draft.shape.context_len))
    return Worker(runner, HeadsDrafter(config, draft, runner, models.target, ops, note) if draft else None)
