"""Stands in for torch.cuda, so that the code that only a GPU reaches runs here.

It shows that the calls fit torch's signatures and that their logic holds. It shows nothing about real hardware.

With `place="cpu"`, kernels run in Triton's interpreter, and a graph replays the launches and ops that it recorded
and none of the Python. With `place="meta"`, tensors have sizes and no values, so a model of any size fits.
"""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from tune.engine.runtime import placement
from tune.kernels.cpu.scale_search import ScaleSearch
from tune.kernels.gpu import driver, selfcheck
from tune.kernels.gpu.cuda import Cuda
from tune.kernels.quantized.samples import random_weight

aten = torch.ops.aten
GIB = 1 << 30
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _random_in_format(_search, matrix, format):
    return random_weight(format, *matrix.shape, torch.Generator())


class _Graph:
    """A stand-in for a CUDA graph: the launches and ops that were recorded, as functions to call."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.work = []

    def replay(self):
        self.gpu.replays += 1
        with _disable_current_modes():
            for run in self.work:
                run()


class PretendGpu(TorchDispatchMode):
    """A stand-in for one GPU, which counts its memory, uploads, waits and graph replays.

    Its allocator holds the most that was ever in use until it is emptied, as torch's does.
    """

    def __init__(self, place="cpu", total_bytes=80 * GIB, others_bytes=0, capability=(9, 0)):
        super().__init__()
        self.place = torch.device(place)
        self.capability = capability
        self.total_bytes = total_bytes
        self.others_bytes = others_bytes  # that other programs hold
        self.used_bytes = self.held_bytes = self.replays = 0
        self.uploads = []  # the sizes of those from pinned memory
        self.waits = []  # whatever made the host wait for the device
        self.capturing = None
        self._counted = weakref.WeakSet()
        self._pinned = weakref.WeakSet()

    @property
    def free_bytes(self):
        return self.total_bytes - self.others_bytes - self.held_bytes

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_pinned = kwargs.pop("pin_memory", False)
        if self.place.type == "meta":
            self._watch_transfers(func, args, kwargs)
            if func is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
                return args[0].zero_()
            if func is aten._local_scalar_dense.default and args[0].is_meta:
                self.waits.append("a value that the host reads")
                return 1.0
        result = func(*args, **kwargs)
        if is_pinned:
            self._pinned.add(result.untyped_storage())
        if func.is_view:
            return result
        if self.place.type == "meta":
            self._count(result)
        elif self.capturing and "empty" not in str(func):
            self.capturing.work.append(
                lambda: [a.copy_(b) for a, b in zip(_tensors(result), _tensors(func(*args, **kwargs)), strict=True)]
            )
        return result

    def _watch_transfers(self, func, args, kwargs):
        places = {each.device.type for each in _tensors(args, kwargs) if each.dim()}
        if func is aten.copy_.default and len(places) == 2:
            on_host = args[0] if args[0].is_cpu else args[1]
            if on_host.untyped_storage() not in self._pinned or args[2:] != (True,):
                self.waits.append("a copy that blocks")
            elif on_host is args[1]:
                self.uploads.append(on_host.nbytes)
        elif func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.waits.append("a copy that blocks")
        else:
            assert len(places) < 2, f"{func} has operands on the host and on the GPU"

    def _count(self, result):
        for storage in (each.untyped_storage() for each in _tensors(result) if each.is_meta):
            if storage not in self._counted:
                if self.used_bytes + storage.nbytes() > self.total_bytes - self.others_bytes:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                self._counted.add(storage)
                self._use(storage.nbytes())
                weakref.finalize(storage, self._use, -storage.nbytes())

    def _use(self, size_bytes):
        self.used_bytes += size_bytes
        self.held_bytes = max(self.held_bytes, self.used_bytes)

    def _empty_cache(self):
        self.held_bytes = self.used_bytes

    def _pin(self, tensor):
        copy = tensor.clone()
        self._pinned.add(copy.untyped_storage())
        return copy

    @contextlib.contextmanager
    def _capture(self, graph, **_):
        self.capturing = graph
        waits = len(self.waits)
        try:
            yield
        finally:
            self.capturing = None
        assert len(self.waits) == waits, "the host waited during a capture"

    def _launch(self, launch):
        def run(kernel, *args, **kwargs):
            if self.place.type == "meta":
                return
            if self.capturing:
                self.capturing.work.append(lambda: launch(kernel, *args, **kwargs))
                return
            with _disable_current_modes():
                launch(kernel, *args, **kwargs)

        return run

    @contextlib.contextmanager
    def plugged_in(self):
        """Inside, the engine finds this GPU and no other."""
        nothing = contextlib.nullcontext()
        open_device = Cuda.__init__
        event = SimpleNamespace(record=lambda: None, synchronize=lambda: self.waits.append("an event"))
        major, minor = self.capability
        properties = SimpleNamespace(
            name="Pretend GPU", major=major, minor=minor, multi_processor_count=132 if self.place.type == "meta" else 4
        )
        stand_ins = {
            "get_device_properties": lambda *_: properties,
            "mem_get_info": lambda *_: (self.free_bytes, self.total_bytes),
            "empty_cache": self._empty_cache,
            "synchronize": lambda *_: self.waits.append("synchronize"),
            "graph": self._capture,
            "CUDAGraph": lambda: _Graph(self),
            "Event": lambda: event,
            **dict.fromkeys(("device", "stream", "Stream", "graph_pool_handle"), lambda *_: nothing),
        }

        def open_here(cuda, index):
            open_device(cuda, index)
            cuda.place = self.place

        patches = [
            *(mock.patch.object(torch.cuda, name, autospec=True, side_effect=f) for name, f in stand_ins.items()),
            mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor)),
            mock.patch.object(Cuda, "__init__", open_here),
            mock.patch.object(
                driver, "gpus", lambda: [driver.Gpu(0, properties.name, self.capability, self.total_bytes)]
            ),
            mock.patch.object(driver, "free_bytes", lambda _: self.free_bytes),
            mock.patch.object(placement, "obstacle", lambda *_, **__: None),
            mock.patch.object(placement, "is_interpreted", lambda: False),
            mock.patch.object(
                interpreter.InterpretedFunction, "run", self._launch(interpreter.InterpretedFunction.run)
            ),
        ]
        if self.place.type == "meta":  # there are no values to compare, or to search for scales
            patches.append(mock.patch.object(ScaleSearch, "quantized", _random_in_format))
            patches.append(mock.patch.object(selfcheck, "relative_error", lambda *_: 0.0))
            patches.append(mock.patch.object(selfcheck, "ReferenceBackend", lambda *_, **__: None))
            run = selfcheck._run_every_op
            patches.append(
                mock.patch.object(selfcheck, "_run_every_op", lambda ops, *rest: run(ops, *rest) if ops else {})
            )
        with contextlib.ExitStack() as stack:
            for patch in (*patches, faithful_interpreter(), self):
                stack.enter_context(patch)
            yield self


@contextlib.contextmanager
def faithful_interpreter():
    """Mends where the interpreter differs from a GPU.

    It computes with the bits of bfloat16 as integers and rounds to it by cutting, and it rounds to FP8 wrongly. And
    numpy's matmul sums some rows in another order than others, as a GPU's matrix units do not.
    """
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary_op = builder.cast_impl, builder.binary_op

    def widened(x):
        if x.dtype.scalar == tl.float8e4nv:
            return handle(_FP8_VALUES[x.data], tl.float32)
        is_narrow = x.dtype.scalar == tl.bfloat16
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_narrow else x

    def exact_cast(self, x, to, _rounding=None):
        if to.scalar == tl.float8e4nv:
            return handle(_to_fp8(widened(x).data), tl.float8e4nv)
        if to.scalar != tl.bfloat16:
            return cast(self, widened(x), to)
        bits = widened(x).data.astype(np.float32).view(np.uint32)
        return handle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)

    def exact_arithmetic(self, a, b, op):
        if a.dtype.scalar != tl.bfloat16 or op not in (np.add, np.subtract, np.multiply):
            return binary_op(self, a, b, op)
        return exact_cast(self, binary_op(self, widened(a), widened(b), op), tl.bfloat16)

    def even_dot(self, a, b, total, *_):
        a, b = (np.ascontiguousarray(widened(each).data, np.float32) for each in (a, b))
        return handle(np.einsum("...ik,...kj->...ij", a, b) + total.data, tl.float32)

    with (
        mock.patch.object(builder, "cast_impl", exact_cast),
        mock.patch.object(builder, "create_fp_to_fp", exact_cast),
        mock.patch.object(builder, "binary_op", exact_arithmetic),
        mock.patch.object(builder, "create_dot", even_dot),
        mock.patch.object(
            builder, "get_bf16", lambda self, x: exact_cast(self, self.get_fp32(x), tl.bfloat16), create=True
        ),
    ):
        yield


def _to_fp8(values):
    """Rounds to the nearest e4m3 number, ties to even, and saturates as a GPU does."""
    with _disable_current_modes():
        floats = torch.from_numpy(np.clip(values.astype(np.float32), -448, 448))
        return floats.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
