"""Loads the target and what drafts for it, and puts their runners together over a cache of some size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.kv_transfer.connector_worker import KvConnectorWorker
from tune.engine.models.drafts import eagle, medusa
from tune.engine.models.drafts.files import HEAD_FILES, DraftFiles
from tune.engine.models.layers.transformer import Transformer
from tune.engine.models.loading.weights import Checkpoint, RandomWeights, Weights, as_stored
from tune.engine.models.lora.bank import AdapterBank
from tune.engine.models.spec import tensor_names as naming
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.shard import Shard
from tune.engine.protocol import Drafter, EngineInfo
from tune.engine.worker.drafters import Heads, HeadsDrafter, ModelDrafter
from tune.engine.worker.rejection import Rejection
from tune.engine.worker.runner import ModelRunner, Relay
from tune.kernels.interface import Group, Ops

Report = Callable[[str], None]


@dataclass(frozen=True)
class Worker:
    runner: ModelRunner
    drafter: Drafter | None = None
    connector: KvConnectorWorker | None = None


@dataclass(frozen=True)
class Models:
    target: Transformer
    draft: Transformer | Heads | None
    taps: Sequence[int]  # the target's layers whose input the draft reads


@dataclass(frozen=True)
class Loader:
    config: EngineConfig
    ops: Ops
    shard: Shard
    group: Group
    replicas: Group
    report: Report

    def load(self, shape: Architecture, folder: Path | None, draft: DraftFiles | None) -> Models:
        """Every stage needs to know the taps, and only the last holds the draft."""
        target = Transformer(shape, self.ops, self._target_weights(shape, folder))
        if not draft:
            return Models(target, None, ())
        with self._blaming_the_draft():
            is_eagle = self.config.speculative.method == "eagle"
            taps = eagle.taps_for(draft.config, self._head_weights(draft), shape) if is_eagle else ()
            return Models(target, self._draft(draft, target) if self.shard.is_last else None, taps)

    def _target_weights(self, shape: Architecture, folder: Path | None) -> Weights:
        weights = self._weights(shape, folder, self.shard, self.report).sharded(self.shard, self.group, self.replicas)
        weights.adapters = AdapterBank(self.config.lora, shape, self.ops) if self.config.lora.slots else None
        return weights

    def _weights(self, shape: Architecture, folder: Path | None, shard: Shard, report: Report) -> Weights:
        parameters = replace(shard, rank=0, ranks=1).parameters(shape)
        if not folder or self.config.model.load_format == "dummy":
            return RandomWeights(self.ops.dtype, self.ops.device.place, parameters, report)
        return Checkpoint.of_model(folder, shape, parameters, report)

    def _draft(self, files: DraftFiles, target: Transformer) -> Transformer | Heads:
        self.report("Loading the draft's weights")
        settings, shard = self.config.speculative, self.shard.of_draft
        if not files.shape:
            return medusa.Medusa(self.ops, self._head_weights(files), target, settings.most_drafts)
        if settings.method == "eagle":
            return eagle.load(files.config, files.shape, self.ops, self._head_weights(files), target)
        shape = files.shape if self.config.model.load_format == "dummy" else as_stored(files.shape, files.folder)
        weights = self._weights(shape, files.folder, shard, lambda _: None)
        return Transformer(shape, self.ops, weights.sharded(shard, self.group))

    def _head_weights(self, files: DraftFiles) -> Checkpoint:
        file = next(files.folder / name for name in HEAD_FILES if (files.folder / name).is_file())
        rename = eagle.rename if self.config.speculative.method == "eagle" else medusa.rename
        weights = Checkpoint(
            files.folder, files.parameters, lambda _: None, [file], lambda name: {rename(name): naming.Part()}
        )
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
    if isinstance(draft, Transformer):
        return Worker(
            runner, ModelDrafter(ModelRunner(config, info.of_draft, draft, ops, review=note), draft.shape.context_len)
        )
    return Worker(runner, HeadsDrafter(config, draft, runner, models.target, ops, note) if draft else None)
