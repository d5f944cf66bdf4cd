"""Where a model's tensors come from: a strictly checked checkpoint, or random numbers."""

import functools
import math
import time
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tune.engine.errors import ConfigError
from tune.engine.models.loading import checkpoint_files
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.shard import Shard
from tune.engine.models.spec.tensor_names import TensorSlice, slices_of

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class LoadProgress:
    """Reports how far the loading of so many `parameters` has come: in tenths, and at most once a second."""

    def __init__(self, parameters: int, report: Callable[[str], None]) -> None:
        self._parameters = parameters
        self._report = report
        self._loaded = 0
        self._reported_at = time.monotonic()

    def add(self, parameters: int) -> None:
        tenths_before = 10 * self._loaded // self._parameters
        self._loaded += parameters
        percent = min(100 * self._loaded // self._parameters, 100)
        if tenths_before < percent // 10 and (percent == 100 or time.monotonic() > self._reported_at + 1):
            self._reported_at = time.monotonic()
            self._report(f"Loading weights: {percent}%")


class Weights(ABC):
    """A source of tensors by name. Layers take whole tensors and cut out their shard; only that is read from disk."""

    def __init__(self, progress: LoadProgress | None) -> None:
        self._progress = progress

    def take(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor for the backend to copy. Its memory is given back when it is dropped."""
        if self._progress:
            self._progress.add(math.prod(shape))
        return self._read(name, shape)

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    @abstractmethod
    def skip(self, prefixes: tuple[str, ...]) -> None:
        """Drops the tensors whose names begin so, such as those that other workers take."""

    @abstractmethod
    def finish(self, unused: tuple[str, ...]) -> None:
        """Refuses tensors that were not taken, except those whose names end in one of `unused`."""


class Checkpoint(Weights):
    """The tensors in some files of a folder, each checked for its shape, its type and for NaN as it is taken.

    `slices_of` turns a stored tensor's name into the weights that it holds. The ranks of a `shard` share the checking.
    """

    def __init__(
        self,
        folder: Path,
        files: Sequence[Path],
        slices_of: Callable[[str], Mapping[str, TensorSlice]],
        shard: Shard | None = None,
        progress: LoadProgress | None = None,
    ) -> None:
        super().__init__(progress)
        self._folder = folder
        self._shard = shard or Shard()
        self._readers: dict[str, tuple[Callable[[], Tensor], TensorSlice]] = {}
        for path in files:
            try:
                for stored_name, read in _readers_of(path).items():
                    self._readers |= {name: (read, part) for name, part in slices_of(stored_name).items()}
            except (SafetensorError, OSError, RuntimeError, ValueError) as error:
                raise ConfigError(f"cannot read {path}: {error}. Delete it and download it again.") from error

    @classmethod
    def of_model(
        cls, folder: Path, model: ModelSpec, shard: Shard | None = None, progress: LoadProgress | None = None
    ) -> Self:
        """Opens a model's weights, under a Llama's names. A tied pair may be stored under either of its two."""
        files = checkpoint_files.weight_files(folder)
        checkpoint = cls(folder, files, functools.partial(slices_of, model=model), shard, progress)
        if model.tied and _HEAD in checkpoint._readers:
            checkpoint._readers.setdefault(_EMBEDDING, checkpoint._readers[_HEAD])
        return checkpoint

    @property
    def names(self) -> set[str]:
        """The names of the tensors that have not been taken."""
        return set(self._readers)

    def peek(self, name: str) -> Tensor:
        """Returns a tensor of any shape and type, and leaves it to be taken."""
        if name not in self._readers:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the weight {name}")
        read, part = self._readers[name]
        return part.of(read())

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.peek(name)
        del self._readers[name]
        if tensor.shape != shape:
            raise ConfigError(f"the weight {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
            raise ConfigError(f"the weight {name} is {tensor.dtype}; only floats of 16 bits or more can be loaded")
        # A test step would miss a NaN in an expert or in a row of the embedding. The ranks share this work.
        if not is_finite(tensor.tensor_split(self._shard.ranks)[self._shard.rank]):
            raise ConfigError(
                f"the weight {name} in {self._folder} holds NaN or infinity; copy it again, or use another checkpoint"
            )
        return tensor

    def skip(self, prefixes: tuple[str, ...]) -> None:
        self._readers = {name: read for name, read in self._readers.items() if not name.startswith(prefixes)}

    def finish(self, unused: tuple[str, ...]) -> None:
        if left := sorted(name for name in self._readers if not name.endswith(unused)):
            names = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
            raise ConfigError(f"the checkpoint in {self._folder} has weights that the model does not use: {names}")


def as_stored(model: ModelSpec, folder: Path) -> ModelSpec:
    """Where the config says tied and the files hold a head of its own, that head counts, as it does in transformers."""
    if not (model.tied and model.has_head):
        return model
    checkpoint = Checkpoint(folder, checkpoint_files.weight_files(folder), functools.partial(slices_of, model=model))
    if not {_EMBEDDING, _HEAD} <= checkpoint.names:
        return model
    embedding = checkpoint.peek(_EMBEDDING)
    return replace(model, tied=embedding.equal(checkpoint.peek(_HEAD).to(embedding.dtype)))


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(math.isfinite(bound) for bound in tensor.aminmax())


def _readers_of(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {name: functools.partial(_read_safetensor, path, name) for name in file.keys()}  # noqa: SIM118
    is_mappable = zipfile.is_zipfile(path)  # torch's older format is not
    try:  # weights_only runs none of a file's code
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable)
    except Exception as error:  # the unpickler has many types of its own
        raise ValueError("it is damaged, or holds more than tensors") from error
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise ValueError("it holds more than tensors")
    return {str(name): tensor.detach().contiguous for name, tensor in tensors.items()}


def _read_safetensor(path: Path, name: str) -> Tensor:
    """The file is mapped anew for each tensor, or every page read would stay resident beside its packed copy."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


class RandomWeights(Weights):
    """Random weights, for `load_format: dummy`.

    The rows of a matrix are overlapping windows of one random vector, so 8B weights take seconds.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, progress: LoadProgress | None = None) -> None:
        super().__init__(progress)
        self._dtype = dtype
        self._device = device

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(sum(shape), generator=generator) / math.sqrt(shape[-1])
        return values.to(self._device, self._dtype).as_strided(shape, [1] * len(shape))

    def skip(self, prefixes: tuple[str, ...]) -> None:
        pass

    def finish(self, unused: tuple[str, ...]) -> None:
        pass
