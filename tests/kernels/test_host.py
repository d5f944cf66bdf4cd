import os

import psutil
import pytest

from tune.kernels import host

MIB = 1 << 20


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "2:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 200000,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            },
            2,
        ),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
    ],
)
def test_cores_follow_affinity_siblings_and_quota(tmp_path, eight_cpus, files, cores):
    assert host.usable_cores(machine(tmp_path, files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a",
            "sys/fs/cgroup/a/memory.max": 100 * MIB,
            "sys/fs/cgroup/a/memory.current": 70 * MIB,
            "sys/fs/cgroup/a/memory.stat": f"anon 1\ninactive_file {20 * MIB}",
        },
        {
            "proc/self/cgroup": "4:memory:/a",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MIB}",
        },
    ],
)
def test_memory_follows_the_cap_and_counts_page_cache_as_free(tmp_path, files):
    assert host.available_memory_bytes(machine(tmp_path, files)) == 50 * MIB


def test_reserved_memory_is_resident_only_where_written():
    before = psutil.Process().memory_info().rss
    memory = host.reserve_memory(1024 * MIB)
    memory[500 * MIB] = 1
    assert psutil.Process().memory_info().rss - before < 64 * MIB


@pytest.mark.usefixtures("eight_cpus")
def test_only_the_nodes_of_allowed_processors_count(tmp_path):
    nodes = {0: 0, 5: 2, 9: 3}
    root = machine(tmp_path, {f"sys/devices/system/cpu/cpu{cpu}/node{node}/x": "" for cpu, node in nodes.items()})
    assert host.numa_nodes(root) == {0, 2}
