"""A checkpoint that is a GGUF file, or a split set of them."""

import functools
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType, PoolingType

from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models import families
from tune.engine.models.download import cache
from tune.engine.models.gguf import config, file_names, formats, header_copies, layout, tokenizer
from tune.engine.models.gguf.split_set import Part, SplitSet, Stamp, stamp_of
from tune.engine.models.gguf.vocabulary import TOKENS, Vocabulary
from tune.engine.models.loading.interface import Checkpoint
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.overrides import overridden
from tune.engine.models.spec.quantization import Readers
from tune.engine.protocol import Pooling

_POOLINGS: dict[int, Pooling | None] = {
    PoolingType.NONE: None,
    PoolingType.MEAN: Pooling("mean", is_declared=True),
    PoolingType.CLS: Pooling("cls", is_declared=True),
    PoolingType.LAST: Pooling("lasttoken", is_declared=True),
}
# The names under general.sampling, by those of a generation_config.json.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


@dataclass(frozen=True, kw_only=True)
class _Model:
    """What a header says of the model, once all of it has been checked."""

    config: dict[str, Any]
    locations: dict[str, layout.Location]


class GgufCheckpoint(Checkpoint):
    """The model whose first or only part is at `path`. Until one from the hub is downloaded, its headers serve."""

    @property
    def hub_version(self) -> str | None:
        """One commit has many models, so the file's name is part of it.

        The hub's files are links. A plain file among them is the user's own, such as a converter's output.
        """
        snapshot = cache.snapshot_of(self.path)
        if not snapshot or (os.path.isfile(self.path) and not self.path.is_symlink()):
            return None
        return self.path.relative_to(snapshot.parent).as_posix()

    def weight_files(self) -> list[Path]:
        return [self.path.with_name(name) for name in file_names.parts_of(self.path.name)]

    def defining_files(self) -> list[Path]:
        return self.weight_files()

    def all_files(self) -> list[Path]:
        return self.weight_files()

    def require_weights(self, name: str) -> None:
        for file in self.weight_files():
            if not os.path.isfile(file):
                raise _lacks(file)

    def config(self, name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        values = overridden(_checked(self._file).config, overrides)
        if overrides:
            families.read(values, name=name)
        return values

    def config_for(self, settings: ModelConfig) -> dict[str, Any]:
        if settings.implementation == "transformers":
            raise ConfigError(f"{settings.name} is a GGUF, which cannot run with model.implementation=transformers")
        return super().config_for(settings)

    def spec(self, settings: ModelConfig) -> ModelSpec:
        """A model that declares a pooling and has no head of its own only embeds."""
        file = self._file
        checked = _checked(file)
        wanted_len = None if settings.max_model_len == "auto" else settings.max_model_len
        model = families.read(self.config_for(settings), wanted_len)
        weights_by_type: Counter[GGMLQuantizationType] = Counter()
        for tensor in file.tensors.values():
            weights_by_type[tensor.type] += math.prod(tensor.shape)
        quantization = formats.quantization_of(
            types={name: location.tensor.type for name, location in checked.locations.items()},
            weights_by_type=weights_by_type,
            file_type=file.metadata.get("general.file_type"),
            dtype=model.dtype if settings.dtype == "auto" else settings.dtype,
        )
        only_embeds = model.tied and _pooling(file) is not None
        return replace(model, quantization=quantization, has_head=model.has_head and not only_embeds)

    def pooling(self, model: ModelSpec, adds_prompt: bool) -> Pooling | None:
        return _pooling(self._file)

    def generation_config(self) -> dict[str, Any]:
        metadata = self._file.metadata
        defaults = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        return defaults | {"eos_token_id": self._vocabulary.end_ids if self._vocabulary else None}

    def tensors(self, model: ModelSpec) -> Readers:
        from tune.engine.models.gguf.tensors import open_weight

        file = self._file
        quantization = model.quantization
        dtype = quantization.dequantized_dtype if isinstance(quantization, formats.GgufQuantization) else model.dtype
        locations = _checked(file).locations
        return {name: functools.partial(open_weight, file, location, dtype) for name, location in locations.items()}

    def tokenizer(self, trust_remote_code: bool) -> Any | None:
        if not (vocabulary := self._vocabulary):
            return None
        from transformers import PreTrainedTokenizerFast

        built = tokenizer.build(vocabulary)
        added = built.get_added_tokens_decoder()  # transformers would make any other token that has a role special
        roles = {f"{role}_token": added[index] for role, index in vocabulary.role_ids.items() if index in added}
        return PreTrainedTokenizerFast(tokenizer_object=built, chat_template=vocabulary.chat_template(), **roles)

    def tokenizer_definition(self, trust_remote_code: bool) -> bytes | None:
        return str(tokenizer.build(self._vocabulary).to_str()).encode() if self._vocabulary else None

    def token_ids(self) -> dict[str, int] | None:
        return self._vocabulary.ordinary_ids() if self._vocabulary else None

    @functools.cached_property
    def _file(self) -> SplitSet:
        return _opened(tuple(_source_of(file) for file in self.weight_files()))

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return Vocabulary(self._file) if tokenizer.has_tokenizer(self._file) else None


@dataclass(frozen=True, kw_only=True)
class _HeaderSource:
    """Where a part's header is to be read, and the state of that file."""

    part: Path
    file: Path  # the part itself, or the copy of its header
    stamp: Stamp


def _source_of(part: Path) -> _HeaderSource:
    for file in (part, header_copies.place_for(part)):
        if file and os.path.isfile(file):
            return _HeaderSource(part=part, file=file, stamp=stamp_of(file.stat()))
    raise _lacks(part)


# A command opens its model many times. Two entries hold a model and its draft.
@functools.lru_cache(maxsize=2)
def _opened(sources: tuple[_HeaderSource, ...]) -> SplitSet:
    return SplitSet(
        [
            Part.open(each.part) if each.file == each.part else header_copies.load(each.part, each.file)
            for each in sources
        ]
    )


@functools.lru_cache(maxsize=2)
def _checked(file: SplitSet) -> _Model:
    values = config.read(file)
    try:
        model = families.read(values)
    except ConfigError as error:
        raise ConfigError(f"{file.path}: {error}") from None
    if tokenizer.has_tokenizer(file):
        tokenizer.check(file)
        file.array(TOKENS, of_strings=True, count=model.vocab_size)
    _pooling(file)
    return _Model(config=values, locations=layout.locations_of(file, model))


def _pooling(file: SplitSet) -> Pooling | None:
    kind = file.metadata.size(f"{file.architecture}.pooling_type", 0, least=0)
    if kind not in _POOLINGS:
        raise ConfigError(f"{file.path} ranks or classifies texts, which is not supported for a GGUF; use its original")
    return _POOLINGS[kind]


def _lacks(part: Path) -> ConfigError:
    count = len(file_names.parts_of(part.name))
    which = f", which is one of a split GGUF's {count} parts; copy or download all of them" if count > 1 else ""
    return ConfigError(f"there is no file {part}{which}")
