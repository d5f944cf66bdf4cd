"""Makes the backend that a config asks for."""

import importlib
from collections.abc import Collection

import torch

from tune.engine.config.schema import DeviceConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.placement import backend_of, choose_gpu, native_level
from tune.kernels import host
from tune.kernels.cpu import BUILD_ADVICE
from tune.kernels.device import CPU, Device
from tune.kernels.gpu.cuda import Cuda
from tune.kernels.interface import Ops
from tune.kernels.quantized.format import WeightFormat
from tune.kernels.reference import ReferenceBackend

_INTERPRETED_PROGRAMS = 12  # under Triton's interpreter; enough that attention splits contexts, as on a GPU


def create_backend(
    settings: DeviceConfig, dtype: torch.dtype, notes: list[str], formats: Collection[WeightFormat] = ()
) -> Ops:
    """Returns the backend. It adds to `notes` when it has to settle for a slower device or backend.

    The native kernels are first checked, with weights in the `formats` too.
    """
    threads = host.usable_cores() if settings.threads == "auto" else settings.threads
    device = _open_device(settings, notes)
    if backend_of(settings, is_gpu=device is not CPU) == "triton":
        if settings.compile and formats:
            notes.append("device.compile tunes only the matrices that this checkpoint leaves unquantized.")
        return _triton_backend(settings, device, dtype)
    if settings.backend != "reference":
        try:
            importlib.import_module("tune.kernels.cpu._native")
        except ImportError as error:
            problem = f"the C++ kernels are not built ({error}). {BUILD_ADVICE}"
            if settings.backend == "native" or settings.isa != "auto" or settings.deterministic:
                raise ConfigError(problem) from error
            notes.append(f"Running on the slow reference backend, because {problem}.")
        else:
            return _native_backend(settings.isa, dtype, threads, formats)
    torch.set_num_threads(threads)
    return ReferenceBackend(dtype, device=device)


def _open_device(settings: DeviceConfig, notes: list[str]) -> Device:
    gpu = choose_gpu(settings, notes)
    if not gpu:
        return CPU
    try:
        return Cuda(gpu.index)
    except (RuntimeError, AssertionError) as error:
        raise EngineError(f"torch cannot use the {gpu.name}: {error}. device.type=cpu runs without it.") from error


def _triton_backend(settings: DeviceConfig, device: Device, dtype: torch.dtype) -> Ops:
    from tune.kernels.gpu.backend import TritonBackend

    if settings.threads != "auto":
        torch.set_num_threads(settings.threads)
    programs = device.programs_at_once if isinstance(device, Cuda) else _INTERPRETED_PROGRAMS
    has_fp8 = isinstance(device, Cuda) and device.has_fp8
    return TritonBackend(
        dtype, device, programs, deterministic=settings.deterministic, compile=settings.compile, has_fp8=has_fp8
    )


def _native_backend(isa: str, dtype: torch.dtype, threads: int, formats: Collection[WeightFormat]) -> Ops:
    from tune.kernels.cpu import _native, selfcheck
    from tune.kernels.cpu.backend import NativeBackend

    levels = _native.runnable_levels()
    level = native_level(isa)
    wrong = [] if level == "portable" else selfcheck.disagreeing_ops(dtype, level, formats)
    if wrong:
        other = "portable" if level == "emulated" else levels[levels.index(level) + 1]
        raise EngineError(
            f"the {level} kernels failed their self-check ({', '.join(wrong)}). "
            f"Run with device.isa={other}, and report this with your processor and compiler."
        )
    return NativeBackend(dtype, level, threads)
