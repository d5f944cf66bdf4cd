"""Opens the tensors in safetensors files and in torch's files."""

import functools
import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tune.engine.errors import ConfigError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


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
        return _safetensors_in(path)
    is_mappable = zipfile.is_zipfile(path)  # torch's older format is not
    try:  # weights_only runs none of a file's code
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable)
    except Exception as error:  # the unpickler has many types of its own
        raise ValueError("it is damaged, or holds more than tensors") from error
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise ValueError("it holds more than tensors")
    return {str(name): tensor.detach().contiguous for name, tensor in tensors.items()}


def _safetensors_in(path: Path) -> dict[str, Callable[[], Tensor]]:
    """The header is parsed only once, since a file of quantized experts lists tens of thousands of tensors."""
    version = _version_of(path)
    with safe_open(path, "pt"), path.open("rb") as file:  # the library checks each entry's type, shape and place
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)

    def read(name: str) -> Tensor:
        """The file is mapped anew for each tensor, or every page read would stay resident beside its packed copy."""
        entry = header[name]
        if entry["dtype"] not in _DTYPES:
            raise ConfigError(f"the tensor {name:.200} in {path} has the type {entry['dtype']}, which is not supported")
        if not path.exists() or _version_of(path) != version:
            raise ConfigError(f"{path} has changed while it was being loaded")
        dtype = _DTYPES[entry["dtype"]]
        start, stop = (8 + header_bytes + offset for offset in entry["data_offsets"])
        data = torch.from_file(str(path), shared=False, size=stop, dtype=torch.uint8)[start:]
        return (data.clone() if start % dtype.itemsize else data).view(dtype).view(entry["shape"])

    return {name: functools.partial(read, name) for name in sorted(header)}


def _version_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
