"""Many arrays that reach the device in one transfer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune.kernels.device import Device

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for an address that is not a multiple of it


@dataclass(frozen=True)
class Mirror:
    host: NDArray[Any]
    device: Tensor


class Upload:
    """One buffer on the host and one on the device, from which `take` cuts matching parts."""

    def __init__(self, device: Device, capacity_bytes: int) -> None:
        self._device, self._end = device, 0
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
        """Leaves out `spare_bytes` at the end of the last part."""
        end = self._end - spare_bytes
        self._device.send(self._buffers.host[:end], self._buffers.device[:end])
