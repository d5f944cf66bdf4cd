from pathlib import Path

import pytest

from tune.kernels import host
from tune.kernels.cpu import memory

MAPS = Path("/proc/self/numa_maps")


def policy_of(array):
    policies = {int(line.split()[0], 16): line.split()[1] for line in MAPS.read_text().splitlines()}
    return policies[max(start for start in policies if start <= array.ctypes.data)]


@pytest.mark.skipif(not MAPS.exists(), reason="the system has no NUMA policies")
def test_memory_is_interleaved_only_if_the_threads_span_several_nodes(monkeypatch):
    if not memory._native.interleave((probe := memory.reserve(4096)).ctypes.data, len(probe), 1):
        pytest.skip("this container may not set a policy")
    monkeypatch.setattr(host, "numa_nodes", lambda: {0})
    assert policy_of(memory.reserve_for_all_threads(1 << 20)) == "default"
    monkeypatch.setattr(host, "numa_nodes", lambda: {0, 1})
    assert policy_of(memory.reserve_for_all_threads(1 << 20)).startswith("interleave:0")
