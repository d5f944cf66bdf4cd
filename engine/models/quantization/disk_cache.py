"""Keeps the matrices that int4 has quantized, so that the next start need not read or search the originals.

Each checkpoint has a folder among the Hugging Face cache's assets, with a safetensors file for each matrix. It is only
a cache: a file that is damaged, of another version or for other weights is made again.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.rows import QuantizedRows, layout_of
from tune.kernels.quantized.weight import QuantizedWeight

# Raise it when the files' layout changes, or the codes that the search finds.
FORMAT_VERSION = 1
_SOURCE_LINK = "source"
_PARTIAL_SUFFIX = ".partial"
_ABANDONED_AFTER_S = 3600


class DiskCache:
    """The quantized matrices of the checkpoint whose weights are in `files`. `report` hears if they cannot be kept.

    `overrides` are those of its config, which says how stored tensors are cut into matrices.
    """

    def __init__(self, files: Sequence[Path], report: Callable[[str], None], overrides: str = "") -> None:
        self._source = files[0].absolute()
        self._root = Path(constants.HF_ASSETS_CACHE, "tune", "int4")
        self._folder = self._root / hashlib.sha256(os.fsencode(self._source)).hexdigest()[:16]
        # Unlike the time of modification, the time of change cannot be set back by a copy.
        stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, files)]
        self._stamp = hashlib.sha256(f"{stats}{overrides}".encode()).hexdigest()
        self._report = report
        self._is_ready = False
        self._has_failed = False

    def load(self, name: str, format: WeightFormat) -> QuantizedWeight | None:
        try:
            with safe_open(self._file(name), "pt") as file:
                metadata = file.metadata() or {}
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            inputs = int(metadata["inputs"])
        except (OSError, SafetensorError, KeyError, ValueError):
            return None
        return _unpacked(format, inputs, tensors) if metadata == self._metadata(format, inputs, tensors) else None

    def save(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        """Reads a weight once, and returns an equal one that is quick to read."""
        tensors = _packed(weight)
        if not self._has_failed:
            try:
                self._write(name, tensors, self._metadata(weight.format, weight.inputs, tensors))
            except (OSError, SafetensorError) as error:
                self._has_failed = True
                self._report(f"Cannot keep the int4 weights in {self._root}, so each start makes them anew: {error}")
        return _unpacked(weight.format, weight.inputs, tensors)

    def _file(self, name: str) -> Path:
        return self._folder / f"{quote(name, safe='')}.safetensors"

    def _metadata(self, format: WeightFormat, inputs: int, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        checksum = zlib.crc32(b"%d" % inputs)
        for key, tensor in sorted(tensors.items()):
            checksum = zlib.crc32(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
        return {
            "version": str(FORMAT_VERSION),
            "source": self._stamp,
            "format": format.name,
            "inputs": str(inputs),
            "crc32": str(checksum),
        }

    def _write(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        if not self._is_ready:
            self._root.mkdir(parents=True, exist_ok=True)
            self._remove_leftovers()
            self._folder.mkdir(mode=0o700, exist_ok=True)  # the weights may be private
            with contextlib.suppress(FileExistsError):
                (self._folder / _SOURCE_LINK).symlink_to(self._source)
            self._is_ready = True
        with tempfile.TemporaryDirectory(_PARTIAL_SUFFIX, dir=self._folder) as partial:
            save_file(tensors, Path(partial, "matrix"), metadata)
            Path(partial, "matrix").replace(self._file(name))

    def _remove_leftovers(self) -> None:
        """Removes the matrices of checkpoints that are gone, and what a killed start was writing."""
        for link in self._root.glob(f"*/{_SOURCE_LINK}*"):  # without the star, a dangling link is not found
            with contextlib.suppress(OSError):
                if not link.exists():
                    shutil.rmtree(link.parent)
        for partial in self._root.glob(f"*/*{_PARTIAL_SUFFIX}"):
            with contextlib.suppress(OSError):
                if partial.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                    shutil.rmtree(partial)


def _planes(format: WeightFormat, field: str) -> list[int]:
    """A field of few bits is stored in planes of these sizes: its low four bits, and then the rest."""
    bits = {"codes": format.bits}
    if format.scale_type == "uint6":
        bits |= {"scales": 6, "offsets": 6}
    return [size for size in (4, bits[field] - 4) if size] if field in bits else []


def _packed(weight: QuantizedWeight) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for start, rows in weight.pieces():
        for field, values in rows.tensors.items():
            planes = enumerate(_planes(weight.format, field))
            parts = {f"{field}.{index}": _pack_bits(values >> 4 * index, bits) for index, bits in planes}
            for key, part in (parts or {field: values}).items():
                if key not in tensors:
                    tensors[key] = part.new_empty(weight.outputs, part.shape[1])
                tensors[key][start : start + len(part)] = part
    return tensors


def _unpacked(format: WeightFormat, inputs: int, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
    def read(start: int, stop: int) -> QuantizedRows:
        fields = {}
        for field, (_, (_, width)) in layout_of(format, stop - start, inputs).items():
            planes = enumerate(_planes(format, field))
            parts = [_unpack_bits(tensors[f"{field}.{index}"][start:stop], bits)[:, :width] for index, bits in planes]
            low, *high = parts or [tensors[field][start:stop]]
            fields[field] = low.add_(high[0], alpha=16) if high else low
        return QuantizedRows(**fields)

    return QuantizedWeight(format=format, outputs=len(tensors["codes.0"]), inputs=inputs, read=read)


def _pack_bits(values: Tensor, bits: int) -> Tensor:
    """Cuts each row into as many parts as fit in a byte, and lays their low bits over one another."""
    count = 8 // bits
    parts = functional.pad(values & (1 << bits) - 1, (0, -values.shape[1] % count)).chunk(count, 1)
    packed = parts[0].clone()
    for index in range(1, count):
        packed.add_(parts[index], alpha=1 << index * bits)
    return packed


def _unpack_bits(packed: Tensor, bits: int) -> Tensor:
    return torch.cat([packed >> shift for shift in range(0, 8, bits)], 1).bitwise_and_((1 << bits) - 1)
