"""`tune doctor`: what this machine offers, and what to fix. It loads neither torch nor a model."""

import importlib
import importlib.metadata
import os
import platform
import resource
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from tune.engine.config.knobs import format_bytes
from tune.engine.errors import ConfigError
from tune.engine.runtime import placement
from tune.kernels import host
from tune.kernels.cpu import BUILD_ADVICE
from tune.kernels.gpu import driver
from tune.tuner.deploy.registry import records as registry
from tune.tuner.report.terminal import say
from tune.tuner.storage import home as state

FORMAT_VERSION = 1
_FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "asimddp", "bf16")
_LITTLE_MEMORY, _LITTLE_DISK, _FEW_FILES = 2 << 30, 5 << 30, 4096


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    level: Literal["ok", "warning", "error"] = "ok"
    fix: str | None = None


def _finding(topic: str, text: str, fix_if: object, fix: str) -> Finding:
    return Finding(topic, text, "warning", fix) if fix_if else Finding(topic, text)


def examine() -> list[Finding]:
    return [*_software(), *_processor(), _backend(), *_gpus(), *_memory(), *_limits(), *_folders()]


def show(findings: list[Finding]) -> None:
    for each in findings:
        style = {"ok": None, "warning": "yellow", "error": "red"}[each.level]
        say(f"{each.topic + ':':12}{each.text}" + f"\n{'':12}{each.fix}" * bool(each.fix), style, stderr=False)
    if not any(each.fix for each in findings):
        say("Nothing to fix.", "green", stderr=False)


def _software() -> Iterator[Finding]:
    try:
        versions = ", ".join(
            f"{name} {importlib.metadata.version(name)}" for name in ("tune-serve", "torch", "transformers")
        )
    except importlib.metadata.PackageNotFoundError as error:
        yield Finding(
            "Software", f"{error.name} is not installed", "error", "Install tune again, with its dependencies."
        )
    else:
        yield Finding("Software", f"{versions}, Python {platform.python_version()}, {sys.platform}")


def _processor() -> Iterator[Finding]:
    features = [name for name in _FEATURES if name in host.processor_features()]
    yield Finding("Processor", host.processor_name() + f": {' '.join(features)}" * bool(features))
    cores, quota = host.usable_cores(), host.cpu_quota()
    limit = "no cgroup quota" if quota is None else f"a cgroup quota of {quota:g}"
    text = (
        f"{cores} to compute on; {len(host.allowed_cpus())} of {psutil.cpu_count()} logical ones allowed, and {limit}"
    )
    yield _finding(
        "Cores", text, quota and quota % 1, "Threads are whole, so make the quota a whole number of cores, at least 1."
    )


def _backend() -> Finding:
    try:
        levels = importlib.import_module("tune.kernels.cpu._native").runnable_levels()
    except ImportError as error:
        return Finding(
            "Backend", f"reference, which is slow: the C++ kernels are not built ({error})", "warning", BUILD_ADVICE
        )
    is_slow = levels[0] == "portable" and platform.machine() in ("x86_64", "AMD64")
    fix = "Without AVX2 and FMA the kernels are slow. In a virtual machine, pass the host's processor type through."
    return _finding("Backend", f"native, with the {levels[0]} kernels, on the CPU", is_slow, fix)


def _gpus() -> Iterator[Finding]:
    if not (gpus := driver.gpus()):
        yield Finding("GPUs", "none found")
    for gpu in gpus:
        problem = placement.obstacle(gpu)
        text = f"{gpu.name}, {format_bytes(gpu.total_bytes)}" + "; it runs the triton backend" * (not problem)
        yield _finding(f"GPU {gpu.index}", text, problem, f"It cannot be used: {problem}.")


def _memory() -> Iterator[Finding]:
    available, total, machine = host.available_memory_bytes(), host.total_memory_bytes(), psutil.virtual_memory().total
    cap = f"a cgroup cap of {format_bytes(total)}" if total < machine else "no cgroup cap"
    text = f"{format_bytes(available)} available of {format_bytes(machine)}, with {cap}"
    fix = "Only the smallest models fit. Free some memory or raise the cap; `tune plan RECIPE` says what one needs."
    yield _finding("Memory", text, available < _LITTLE_MEMORY, fix)
    if mode := host.huge_pages_mode():
        fix = f"Weights are read faster with them: echo madvise | sudo tee /{host.HUGE_PAGES_FILE}"
        yield _finding("Huge pages", mode, mode == "never", fix)


def _limits() -> Iterator[Finding]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    fix = "Each client takes one. Raise the hard limit: ulimit -Hn, or LimitNOFILE under systemd."
    yield _finding("Open files", f"up to {files:,}", 0 <= files < _FEW_FILES, fix)


def _folders() -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    probe = state.home() / f"doctor-{os.getpid()}"
    try:
        state.write(probe, b"")
        probe.unlink()
    except ConfigError as error:
        yield Finding("State", str(error), "error", "Set TUNE_HOME to a folder that you can write to.")
    else:
        failed, text = list(registry.failures()), str(state.home())
        yield _finding("State", text, failed, f"These have failed: {', '.join(failed)}. `tune ps` says why.")
    cache = Path(HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(each for each in (cache, *cache.parents) if os.path.exists(each))).free
    fix = "Downloads may not fit. Free some space, or set HF_HOME to a larger disk."
    yield _finding("Models", f"{cache}, with {format_bytes(free)} free", free < _LITTLE_DISK, fix)
