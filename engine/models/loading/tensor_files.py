"""Opens the tensors in safetensors files and in torch's files."""

import functools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tune.engine.errors import ConfigError


def readers(files: Sequence[Path]) -> dict[str, Callable[[], Tensor]]:
    """Returns, for each tensor's name, a function that maps it into memory. Only the pages that are used are read."""
    found: dict[str, Callable[[], Tensor]] = {}
    for path in files:
        try:
            found |= _readers_of(path)
        except (SafetensorError, OSError, RuntimeError, ValueError) as error:
            raise ConfigError(f"cannot read {path}: {error}. Delete it and download it again.") from error
    return found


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
