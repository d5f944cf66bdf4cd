"""Many arrays that reach the device in one transfer."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune.kernels.device import Device

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for an address that is not a multiple of it


def send_together(device: Device, *arrays: Sequence["bytes | array[int]"]) -> list[Tensor]:
    """Uploads arrays of no fixed size. Each is given in pieces of 32-bit words, and returned as an int32 tensor."""
    pieces: list[bytes | array[int]] = []
    spans = []
    end = 0
    for parts in arrays:
        size = sum(memoryview(part).nbytes for part in parts)
        padding = -size % ALIGNMENT
        pieces += (*parts, bytes(padding))
        spans.append((end // 4, (end + size) // 4))
        end += size + padding
    words = device.send(np.frombuffer(bytearray().join(pieces), np.int32))
    return [words[start:stop] for start, stop in spans]


@dataclass(frozen=True)
class Mirror:
    """An array on the host, and the tensor on the device that an upload copies it to."""

    host: NDArray[Any]
    device: Tensor


class Upload:
    """One buffer on the host and one on the device, from which `take` cuts matching parts."""

    def __init__(self, device: Device, capacity_bytes: int) -> None:
        self._device = device
        self._end = 0
        self._buffers = Mirror(
            np.zeros(capacity_bytes, np.uint8), torch.zeros(capacity_bytes, dtype=torch.uint8, device=device.place)
        )

    def take(self, dtype: torch.dtype, count: int) -> Mirror:
        start = self._end + -self._end % ALIGNMENT
        self._end = start + count * dtype.itemsize
        assert self._end <= len(self._buffers.host)
        host = torch.from_numpy(self._buffers.host)[start : self._end].view(dtype).numpy()
        return Mirror(host, self._buffers.device[start : self._end].view(dtype))

    def send(self, spare_bytes: int = 0) -> None:
        """Copies the host's buffer to the device, but for `spare_bytes` at the end of the last part."""
        end = self._end - spare_bytes
        self._device.send(self._buffers.host[:end], self._buffers.device[:end])
