"""Asks NVIDIA's driver about the GPUs, without torch. It sees what torch will see, CUDA_VISIBLE_DEVICES included."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    total_bytes: int


def _started() -> ctypes.CDLL | None:
    """Every function of the driver returns 0 on success."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if cuda.cuInit(0) else cuda


def _handle(cuda: ctypes.CDLL, index: int) -> c_int:
    cuda.cuDeviceGet(byref(handle := c_int()), index)
    return handle


def gpus() -> list[Gpu]:
    if not (cuda := _started()):
        return []
    found, name = [], ctypes.create_string_buffer(256)
    cuda.cuDeviceGetCount(byref(count := c_int()))
    for index in range(count.value):
        handle, major, minor, total = _handle(cuda, index), c_int(), c_int(), c_size_t()
        cuda.cuDeviceGetName(name, len(name), handle)
        cuda.cuDeviceGetAttribute(byref(major), _MAJOR, handle)
        cuda.cuDeviceGetAttribute(byref(minor), _MINOR, handle)
        cuda.cuDeviceTotalMem_v2(byref(total), handle)
        found.append(Gpu(index, name.value.decode(errors="replace"), (major.value, minor.value), total.value))
    return found


def cuda_version() -> tuple[int, int]:
    """Returns the latest version of CUDA that the driver supports."""
    version = c_int()
    if cuda := _started():
        cuda.cuDriverGetVersion(byref(version))
    return version.value // 1000, version.value % 1000 // 10


def free_bytes(gpu: Gpu) -> int:
    """Returns what a new process could take, which is nothing if there is no room for its context."""
    cuda, context, free = _started(), c_void_p(), c_size_t()
    if cuda and not cuda.cuDevicePrimaryCtxRetain(byref(context), handle := _handle(cuda, gpu.index)):
        cuda.cuCtxPushCurrent_v2(context)
        cuda.cuMemGetInfo_v2(byref(free), byref(c_size_t()))
        cuda.cuCtxPopCurrent_v2(byref(context))
        cuda.cuDevicePrimaryCtxRelease_v2(handle)
    return free.value
