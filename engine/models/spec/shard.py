"""The part of a model that one worker holds. It imports no torch, so a plan splits as the workers will."""

import itertools
from dataclasses import dataclass, replace

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.models.spec.architecture import Architecture


def split(total: int, parts: int) -> list[range]:
    """As evenly as can be, with the larger parts first."""
    ends = itertools.accumulate((total // parts + (part < total % parts) for part in range(parts)), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


@dataclass(frozen=True)
class Shard:
    """One rank's columns of one stage's layers."""

    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stage_layers: tuple[int, ...] = ()  # how many each stage has; nothing, without a pipeline
    drafts_with_embedding: bool = False
    replica: int = 0
    replicas: int = 1  # over which the experts are spread

    @property
    def is_last(self) -> bool:
        return self.stage >= len(self.stage_layers) - 1

    @property
    def has_embedding(self) -> bool:
        return not self.stage or (self.is_last and self.drafts_with_embedding)

    @property
    def of_draft(self) -> "Shard":
        """A draft lies on the last stage, split as that is."""
        return Shard(self.rank, self.ranks)

    def layers(self, total: int) -> range:
        first = sum(self.stage_layers[: self.stage])
        return range(first, first + self.stage_layers[self.stage]) if self.stage_layers else range(total)

    def columns(self, total: int) -> range:
        return split(total, self.ranks)[self.rank]

    def experts(self, total: int) -> range:
        return split(total, self.replicas)[self.replica]

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Returns its query heads and KV heads. Ranks that hold the same KV head divide its query heads.

        6 heads over 2 KV heads, on 3 ranks:   0 1 | 2 | 3 4 5
                                                0  | 0 |   1
        """
        group = heads // kv_heads
        if self.ranks <= kv_heads:
            own = self.columns(kv_heads)
            return range(own.start * group, own.stop * group), own
        kv, sharers = next(each for each in enumerate(split(self.ranks, kv_heads)) if self.rank in each[1])
        own = split(group, len(sharers))[self.rank - sharers.start]
        return range(kv * group + own.start, kv * group + own.stop), range(kv, kv + 1)

    def part_of(self, whole: Architecture) -> Architecture:
        """Has its sizes, but the layers of all stages."""
        heads, kv_heads = map(len, self.heads(whole.heads, whole.kv_heads))
        vocab_size, mlp_width = len(self.columns(whole.vocab_size)), len(self.columns(whole.mlp_width))
        if mixture := whole.mixture:
            mixture = replace(
                mixture, experts=len(self.experts(mixture.experts)), width=len(self.columns(mixture.width))
            )
        return replace(
            whole, vocab_size=vocab_size, mlp_width=mlp_width, heads=heads, kv_heads=kv_heads, mixture=mixture
        )

    def parameters(self, whole: Architecture) -> int:
        own, tables = self.part_of(whole), (self.has_embedding, self.is_last and whole.has_head)
        rows = own.vocab_size * (any(tables) if own.tied else sum(tables)) + own.learned_positions * (not self.stage)
        return own.parameters_of(self.layers(whole.layers)) + own.width * rows


def shards_of(
    config: EngineConfig, model: Architecture, draft: Architecture | None = None, replica: int = 0
) -> list[Shard]:
    """By worker: the first stage's ranks, then the second's. Refuses a layout that the model cannot have."""
    parallel = config.parallel
    for name, each in (("the model", model), ("speculative.model", draft)):
        if each and parallel.tensor > (
            most := min(each.heads, (each.mixture or each).width, each.mlp_width, each.vocab_size)
        ):
            raise ConfigError(f"parallel.tensor is {parallel.tensor}, but {name} can be split only {most} ways")
    if parallel.expert and parallel.in_lockstep > (experts := model.mixture.experts if model.mixture else 0):
        raise ConfigError(f"parallel.expert needs an expert for each replica, and the model has {experts or 'none'}")
    if parallel.pipeline > model.layers:
        raise ConfigError(f"parallel.pipeline is {parallel.pipeline}, but the model has only {model.layers} layers")
    # The last stage also has the head, so it is the first to get fewer.
    counts = parallel.layers or tuple(map(len, split(model.layers, parallel.pipeline)))
    if sum(counts) != model.layers:
        raise ConfigError(f"parallel.layers add up to {sum(counts)}, but the model has {model.layers}")
    stages, is_eagle = counts if len(counts) > 1 else (), config.speculative.method == "eagle"
    return [
        Shard(rank, parallel.tensor, stage, stages, is_eagle, replica, parallel.in_lockstep)
        for stage in range(parallel.pipeline)
        for rank in range(parallel.tensor)
    ]
