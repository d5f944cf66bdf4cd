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
from tune.engine.models.lora.bank import AdapterBank
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.shard import Shard
from tune.engine.models.spec.tensor_names import Part, parts_of
from tune.kernels.interface import Alone, Group

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weights(ABC):
    """Layers take whole tensors and cut out their shard. Only what they then copy is read from the disk."""

    shard = Shard()
    group: Group = Alone()  # the ranks of its stage
    replicas: Group = Alone()  # the workers that have the other experts
    adapters: AdapterBank | None = None

    def __init__(self, parameters: int, report: Callable[[str], None]) -> None:
        self._parameters, self._report = parameters, report
        self._taken, self._reported_at = 0, time.monotonic()

    def sharded(self, shard: Shard, group: Group, replicas: Group | None = None) -> Self:
        self.shard, self.group, self.replicas = shard, group, replicas or Alone()
        return self

    def take(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor for the backend to copy. Its memory is given back when it is dropped."""
        tenths = 10 * self._taken // self._parameters
        self._taken += math.prod(shape)
        percent = min(100 * self._taken // self._parameters, 100)
        if tenths < percent // 10 and (percent == 100 or time.monotonic() > self._reported_at + 1):
            self._reported_at = time.monotonic()
            self._report(f"Loading weights: {percent}%")
        return self._read(name, shape)

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    @abstractmethod
    def skip(self, prefixes: tuple[str, ...]) -> None:
        """Drops the tensors that other workers take."""

    @abstractmethod
    def finish(self, spare: tuple[str, ...]) -> None:
        """Refuses tensors that were not taken, except those whose names end in one of `spare`."""


class Checkpoint(Weights):
    """By default it reads a model's weight files. `parts_of` gives the names by which a tensor is taken."""

    def __init__(
        self,
        folder: Path,
        parameters: int,
        report: Callable[[str], None],
        files: Sequence[Path] = (),
        parts_of: Callable[[str], Mapping[str, Part]] = lambda name: {name: Part()},
    ) -> None:
        super().__init__(parameters, report)
        self._folder = folder
        self._readers: dict[str, tuple[Callable[[], Tensor], Part]] = {}
        for path in files or checkpoint_files.weight_files(folder):
            try:
                for stored, read in _readers_of(path).items():
                    self._readers |= {name: (read, part) for name, part in parts_of(stored).items()}
            except (SafetensorError, OSError, RuntimeError, ValueError) as error:
                raise ConfigError(f"cannot read {path}: {error}. Delete it and download it again.") from error

    @classmethod
    def of_model(cls, folder: Path, model: Architecture, parameters: int, report: Callable[[str], None]) -> Self:
        """Its tensors have a Llama's names. A tied pair may be stored under either of its two."""
        checkpoint = cls(folder, parameters, report, parts_of=functools.partial(parts_of, model=model))
        if model.tied and _HEAD in checkpoint._readers:
            checkpoint._readers.setdefault(_EMBEDDING, checkpoint._readers[_HEAD])
        return checkpoint

    @property
    def names(self) -> set[str]:
        """Of the tensors that have not been taken."""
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
        # A trial step would miss one in an expert or in a row of the embedding. The ranks share this work.
        if not is_finite(tensor.tensor_split(self.shard.ranks)[self.shard.rank]):
            raise ConfigError(
                f"the weight {name} in {self._folder} holds NaN or infinity; copy it again, or use another checkpoint"
            )
        return tensor

    def skip(self, prefixes: tuple[str, ...]) -> None:
        self._readers = {name: read for name, read in self._readers.items() if not name.startswith(prefixes)}

    def finish(self, spare: tuple[str, ...]) -> None:
        if left := sorted(name for name in self._readers if not name.endswith(spare)):
            names = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
            raise ConfigError(f"the checkpoint in {self._folder} has weights that the model does not use: {names}")


def as_stored(model: Architecture, folder: Path) -> Architecture:
    """Where the config says tied and the files hold a head of its own, that head counts, as it does in transformers."""
    if not (model.tied and model.has_head):
        return model
    checkpoint = Checkpoint(folder, model.parameters, lambda _: None, parts_of=functools.partial(parts_of, model=model))
    if not {_EMBEDDING, _HEAD} <= checkpoint.names:
        return model
    embedding = checkpoint.peek(_EMBEDDING)
    return replace(model, tied=embedding.equal(checkpoint.peek(_HEAD).to(embedding.dtype)))


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(math.isfinite(bound) for bound in tensor.aminmax())


def _readers_of(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {name: functools.partial(_read_safely, path, name) for name in file.keys()}  # noqa: SIM118
    is_mappable = zipfile.is_zipfile(path)  # torch's older format is not
    try:  # weights_only runs none of a file's code
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable)
    except Exception as error:  # the unpickler has many types of its own
        raise ValueError("it is damaged, or holds more than tensors") from error
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise ValueError("it holds more than tensors")
    return {str(name): tensor.detach().contiguous for name, tensor in tensors.items()}


def _read_safely(path: Path, name: str) -> Tensor:
    """The file is mapped anew for each tensor, or every page read would stay resident beside its packed copy."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


class RandomWeights(Weights):
    """The rows of a matrix are overlapping windows of one random vector, so 8B weights take seconds."""

    def __init__(self, dtype: torch.dtype, place: torch.device, parameters: int, report: Callable[[str], None]) -> None:
        super().__init__(parameters, report)
        self._dtype, self._place = dtype, place

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(sum(shape), generator=generator) / math.sqrt(shape[-1])
        return values.to(self._place, self._dtype).as_strided(shape, [1] * len(shape))

    def skip(self, prefixes: tuple[str, ...]) -> None:
        pass

    def finish(self, spare: tuple[str, ...]) -> None:
        pass
