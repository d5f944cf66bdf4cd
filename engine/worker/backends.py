"""Chooses the backend that a config asks for."""

import importlib

import torch

from tune.engine.config import DeviceConfig
from tune.engine.errors import ConfigError, EngineError
from tune.kernels import host
from tune.kernels.cpu import BUILD_ADVICE
from tune.kernels.interface import Ops
from tune.kernels.reference import ReferenceBackend

_MAX_THREADS = 1024


def create_backend(device: DeviceConfig, dtype: torch.dtype, int8: bool, notes: list[str]) -> Ops:
    """Adds to `notes` when it has to settle for the slow backend."""
    threads = host.usable_cores() if device.threads == "auto" else device.threads
    if threads > _MAX_THREADS:
        raise ConfigError(f"device.threads is {threads}; the most is {_MAX_THREADS}")
    if device.backend != "reference":
        try:
            importlib.import_module("tune.kernels.cpu._native")
        except ImportError as error:
            problem = f"the C++ kernels are not built ({error}). {BUILD_ADVICE}"
            if device.backend == "native" or device.isa != "auto":
                raise ConfigError(problem) from error
            notes.append(f"Running on the slow reference backend, because {problem}.")
        else:
            return _native_backend(device.isa, dtype, int8, threads)
    if device.isa != "auto":
        raise ConfigError(f"device.isa={device.isa} applies only to the native backend")
    torch.set_num_threads(threads)
    return ReferenceBackend(dtype, int8=int8)


def _native_backend(isa: str, dtype: torch.dtype, int8: bool, threads: int) -> Ops:
    from tune.kernels.cpu import _native, selfcheck
    from tune.kernels.cpu.backend import NativeBackend

    levels = _native.runnable_levels()
    level = levels[0] if isa == "auto" else isa
    if level not in levels:
        raise ConfigError(f"this processor cannot run device.isa={level}; it runs {', '.join(levels)}")
    if level != "portable" and (wrong := selfcheck.disagreeing_ops(dtype, level, int8=int8)):
        other = "portable" if level == "emulated" else levels[levels.index(level) + 1]
        raise EngineError(
            f"the {level} kernels failed their self-check ({', '.join(wrong)}). "
            f"Run with device.isa={other}, and report this with your processor and compiler."
        )
    return NativeBackend(dtype, level, threads, int8=int8)
