"""Collectives among the ranks of one machine. They go through shared memory, and so can be part of a captured step."""

import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tune.kernels.cpu import _native
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.interface import NoKernel

_SLOT_FLOATS = 1 << 19  # what a rank can hand over at once; more takes several rounds


def shared_bytes(ranks: int) -> int:
    return _native.Exchange.bytes(ranks, _SLOT_FLOATS)


class SharedMemoryGroup:
    """One rank's side of the collectives. All ranks map the same `memory`: `shared_bytes(ranks)` bytes of zeros."""

    def __init__(self, backend: NativeBackend, memory: mmap.mmap, rank: int, ranks: int) -> None:
        self._backend = backend
        self._rank = rank
        self._memory = np.frombuffer(memory, np.uint8, shared_bytes(ranks))
        self._exchange = _native.Exchange(self._memory.ctypes.data, rank, ranks, _SLOT_FLOATS)

    def all_reduce(self, x: Tensor) -> Tensor:
        with self._backend.op(len(x)) as op:
            out = op.output(x.shape[1])
            op.program.sum(self._exchange, op.address(x, *out.shape), x.shape[1], out.data_ptr())
        return out

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if max(widths) > _SLOT_FLOATS:
            raise NoKernel(f"a rank can hold at most {_SLOT_FLOATS} tokens of the vocabulary")
        with self._backend.op(len(x)) as op:
            out = op.output(sum(widths), x.dtype)
            own = op.address(x.view(torch.float32), len(x), widths[self._rank])
            op.program.gather(self._exchange, own, list(widths), out.data_ptr())
        return out
