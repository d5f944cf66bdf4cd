"""Which GPU or which cores a worker runs on. It imports no torch, so a plan decides as the worker will."""

import contextlib
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tune.engine.config.schema import DeviceConfig, EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.shard import split
from tune.engine.protocol import LocalRank
from tune.kernels import host
from tune.kernels.gpu import MAX_HEAD_SIZE, driver
from tune.kernels.gpu.driver import Gpu

_OLDEST = (8, 0)  # that Triton supports, and that has bfloat16


def is_interpreted() -> bool:
    """Triton reads its own switch when it is imported, so no knob can stand in for it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def choose_gpu(device: DeviceConfig, notes: list[str]) -> Gpu | None:
    """Returns None for the CPU. Adds to `notes` when a GPU has to be passed over."""
    if device.backend == "triton" and is_interpreted() and not device.names_gpu:
        return None
    is_required = device.names_gpu or device.backend == "triton"
    if not is_required and (device.type == "cpu" or device.backend != "auto" or device.isa != "auto"):
        return None
    if device.type == "cpu":
        raise ConfigError("on a CPU, device.backend=triton runs only under Triton's interpreter: TRITON_INTERPRET=1")
    gpus, index = driver.gpus(), 0 if device.ids == "auto" else device.ids[0]
    if not gpus and is_required:
        raise ConfigError(
            "no NVIDIA GPU was found. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or leave device.type, ids and "
            "backend at auto to run on the CPU."
            + " TRITON_INTERPRET=1 runs Triton there."
            * (device.backend == "triton")
        )
    if not gpus:
        return None
    if index >= len(gpus):
        raise ConfigError(f"device.ids names GPU {index}, but the last one here is {len(gpus) - 1}")
    if not (problem := obstacle(gpus[index], needs_triton=device.backend != "reference")):
        return gpus[index]
    if is_required:
        raise ConfigError(f"the {gpus[index].name} cannot be used: {problem}")
    notes.append(f"Running on the CPU, and not on the {gpus[index].name}: {problem}.")
    return None


def would_use_gpu(device: DeviceConfig) -> bool:
    """Also for a recipe that asks for a GPU which this machine does not have."""
    try:
        return choose_gpu(device, []) is not None
    except ConfigError:
        return device.type != "cpu"


@dataclass(frozen=True)
class Seated:
    config: EngineConfig  # with this worker's own GPU, or its number of threads
    neighbours: int  # the workers that share the machine's memory, with itself
    cpus: set[int] | None = None  # to which it keeps
    notes: tuple[str, ...] = ()


def shares_out_cores(config: EngineConfig) -> bool:
    """Whether a worker's cores depend on how many others its machine has."""
    return config.device.threads == "auto" or config.parallel.has_worker_processes


def seated(config: EngineConfig, seat: LocalRank) -> Seated:
    device = config.device
    if seat.count == 1:
        return Seated(config, 1)
    if choose_gpu(device, []):
        ids = range(len(driver.gpus())) if device.ids == "auto" else device.ids
        if (needed := seat.count or seat.index + 1) > len(ids):
            source = "this machine has" if device.ids == "auto" else "device.ids names"
            raise ConfigError(
                f"parallel puts {needed} workers here, each with a GPU of its own, but {source} {len(ids)}"
            )
        return Seated(EngineConfig.of(config, {"ids": ids[seat.index]}), 1)
    usable = host.usable_cores()
    threads = max(usable // (seat.count or usable), 1) if device.threads == "auto" else device.threads
    own = EngineConfig.of(config, {"threads": threads})
    if not seat.count:
        return Seated(own, max(usable // threads, config.parallel.tensor))
    if seat.count * threads > usable:
        crowded = f"{seat.count} workers with {seat.count * threads} threads share {usable} cores, which is slow."
        return Seated(own, seat.count, notes=(crowded,))
    # Under a quota, the cores are shared with strangers, and the system knows best which are free.
    if len(cores := host.physical_cores()) > usable or not shares_out_cores(config):
        return Seated(own, seat.count)
    return Seated(own, seat.count, {cpu for core in split(len(cores), seat.count)[seat.index] for cpu in cores[core]})


def take_seat(config: EngineConfig, seat: LocalRank) -> Seated:
    if (found := seated(config, seat)).cpus:
        host.pin(found.cpus)
    return found


def backend_of(device: DeviceConfig, is_gpu: bool) -> str:
    return device.backend if device.backend != "auto" else "triton" if is_gpu else "native"


def native_level(isa: str) -> str:
    """Raises ImportError if the C++ kernels are not built."""
    levels = importlib.import_module("tune.kernels.cpu._native").runnable_levels()
    if isa not in ("auto", *levels):
        raise ConfigError(f"this processor cannot run device.isa={isa}; it runs {', '.join(levels)}")
    return str(levels[0]) if isa == "auto" else isa


def check_backend(config: EngineConfig, dtype: str, model: ModelSpec) -> None:
    """Refuses what the backend that would be chosen here cannot do."""
    gpu = choose_gpu(config.device, [])
    if backend_of(config.device, bool(gpu)) != "triton":
        if config.device.compile:
            raise ConfigError("device.compile applies only to the triton backend, and this engine would run on the CPU")
        with contextlib.suppress(ImportError):  # the worker says how to build them
            native_level(config.device.isa)
    elif not gpu and dtype == "bfloat16":
        raise ConfigError("Triton's interpreter is wrong in bfloat16; use model.dtype=float32 or float16")
    else:
        for head_size in {layer.mixer.head_size for layer in model.layers}:
            if head_size % 2 or head_size > MAX_HEAD_SIZE:
                raise ConfigError(
                    f"the Triton kernels need an even head size of at most {MAX_HEAD_SIZE}; got {head_size}. "
                    "device.backend=reference runs any shape."
                )


def obstacle(gpu: Gpu, needs_triton: bool = True) -> str | None:
    if gpu.capability < _OLDEST:
        return "it has compute capability {}.{}, and tune needs {}.{} or later".format(*gpu.capability, *_OLDEST)
    if not (needed := _cuda_of_torch()):
        return "this torch was built without CUDA; install the one from PyPI: pip uninstall torch && pip install torch"
    if (offered := driver.cuda_version())[0] < needed[0]:
        return (
            "this torch needs a driver for CUDA {}, and the driver here is for CUDA {}.{}; ".format(needed[0], *offered)
            + f"install a newer NVIDIA driver, or a torch for CUDA {offered[0]} from https://pytorch.org/get-started/locally/"
        )
    if needs_triton and not importlib.util.find_spec("triton"):
        return "Triton is missing; install it with: pip install triton"
    if needs_triton and is_interpreted():
        return "TRITON_INTERPRET is set, so no kernel would run on it"
    return None


def _cuda_of_torch() -> tuple[int, int] | None:
    """Returns the version that torch was built with. A driver runs any of its own major version, and older ones."""
    spec = importlib.util.find_spec("torch")
    version = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    found = re.search(r"""^cuda\b.*= *['"](\d+)\.(\d+)""", version, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None
