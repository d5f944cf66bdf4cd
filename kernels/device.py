"""Where a backend's tensors lie, and how numbers get there and back."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from tune.kernels import host

Result = TypeVar("Result")
Program = Callable[[int], Result]  # runs ops on a number of rows


class Device(Protocol):
    name: str
    place: torch.device
    is_queued: bool  # whether ops only join a queue, so that the host can go on

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, this thread's ops go to this device."""

    def aside(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Returns a context for another thread. Its ops follow those given so far, run beside later ones, and are
        done when it ends.
        """

    def reserve(self, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a large tensor whose values are not set."""

    def send(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Copies an array to the device without waiting. The array may change at once."""

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        """Starts copying tensors back, and returns a function that waits for them, as nested lists."""

    def record(self, step: Program[Result], sizes: Sequence[int]) -> Program[Result]:
        """Returns an equivalent of `step` that replays the device's work for these numbers of rows."""


class _Cpu:
    name = "the CPU"
    place = torch.device("cpu")
    is_queued = False

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def aside(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return contextlib.nullcontext

    def reserve(self, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(host.reserve_memory(math.prod(sizes) * dtype.itemsize), dtype=dtype).view(sizes)

    def send(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        return torch.from_numpy(array.copy()) if into is None else into.copy_(torch.from_numpy(array))

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        lists = [tensor.tolist() for tensor in tensors]
        return lambda: lists

    def record(self, step: Program[Result], sizes: Sequence[int]) -> Program[Result]:
        return step


CPU: Device = _Cpu()
