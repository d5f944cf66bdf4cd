"""Notices when other programs take the processor from a measurement."""

import contextlib
import time

import psutil

from tune.engine.errors import ConfigError
from tune.kernels import host
from tune.tuner.deploy.registry import records as registry

TOLERATED = 0.15  # of the cores
_BUSY_CORES = 0.3
_GLANCE_S = 0.5
_QUIET_GLANCES = 4  # in a row
_NAMING_S = 0.2
_NAMED_PROGRAMS = 3


class Disturbed(Exception):
    """Other programs left no quiet time for a measurement. It says nothing about a server or its settings."""


class OutsideLoad:
    """Starts counting when it is made. What this process and its descendants use is not outside."""

    def __init__(self) -> None:
        self._cpus, self._start = host.allowed_cpus(), time.monotonic()
        self._before_s = self._others_s()

    def share(self) -> float:
        """Returns the part of the cores that a server would use which others have had since.

        The system counts in ticks, so it watches for at least a moment.
        """
        time.sleep(max(self._start + _GLANCE_S - time.monotonic(), 0))
        cores, elapsed_s = host.usable_cores(), max(time.monotonic() - self._start, _GLANCE_S)
        threads_in_a_core = (psutil.cpu_count() or 1) / (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)
        spare = max(0.0, len(self._cpus) - cores * threads_in_a_core)  # beyond a quota
        return max(0.0, (self._others_s() - self._before_s) / elapsed_s - spare) / cores

    def disturbance(self) -> str | None:
        """Says what the load was, if it was too much."""
        if (share := self.share()) <= TOLERATED:
            return None
        names = _busiest_programs()
        return f"other programs took {share:.0%} of the cores" + (f" ({', '.join(names)})" if names else "")

    def _others_s(self) -> float:
        """Time that a hypervisor gave to other machines counts too. Interrupts are mostly our own traffic."""
        times = [each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        busy_s = sum(getattr(each, kind, 0.0) for each in times for kind in ("user", "nice", "system", "steal"))
        return float(busy_s) - _cpu_s(psutil.Process().pid)


def wait_for_quiet(deadline: float) -> bool:
    """Returns whether it came in time."""
    quiet_glances = 0
    while quiet_glances < _QUIET_GLANCES and time.monotonic() < deadline:
        quiet_glances = quiet_glances + 1 if OutsideLoad().share() <= TOLERATED else 0
    return quiet_glances == _QUIET_GLANCES


def _busiest_programs() -> list[str]:
    """Of those that are still at work, and that can be seen from here."""
    own = {(this := psutil.Process()), *this.children(recursive=True)}
    before_s = {each: _own_cpu_s(each) for each in psutil.process_iter() if each not in own}
    time.sleep(_NAMING_S)
    used_s = {each: _own_cpu_s(each) - before for each, before in before_s.items()}
    names = []
    for process in sorted(used_s, key=used_s.__getitem__, reverse=True)[:_NAMED_PROGRAMS]:
        if used_s[process] > TOLERATED * _NAMING_S:
            with contextlib.suppress(psutil.Error):
                names.append(f"{process.name()} with pid {process.pid}")
    return names


def _own_cpu_s(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return float(sum(process.cpu_times()[:2]))
    return 0.0


def refuse_beside_busy_deployments() -> None:
    if not (running := registry.running()):
        return
    before = [_cpu_s(record.pid) for record in running]
    time.sleep(_GLANCE_S)
    for record, before_s in zip(running, before, strict=True):
        if _cpu_s(record.pid) - before_s > _BUSY_CORES * _GLANCE_S:
            raise ConfigError(
                f"the deployment {record.name} at {record.url} is busy on the cores that this needs to itself. "
                f"Stop it with `tune down {record.name}`."
            )


def _cpu_s(pid: int) -> float:
    """Of a process and all its descendants, also those that have ended."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total
