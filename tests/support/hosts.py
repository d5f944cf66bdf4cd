"""Two machines, made of network namespaces that are joined by a cable and have no other route."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest

from support.commands import eventually


def _namespace_of(pid):
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")


@dataclass
class Host:
    pid: int  # of the process that holds it
    address: str

    @property
    def prefix(self):
        return ["nsenter", "--target", str(self.pid), "--net"]

    def ip(self, words):
        subprocess.run([*self.prefix, "ip", *words.split()], check=True)

    def processes(self):
        """All were started by the test, since nothing else knows of the namespace."""
        own = _namespace_of(self.pid)
        return [
            each
            for each in psutil.process_iter()
            if _namespace_of(each.pid) == own and each.pid not in (self.pid, os.getpid())
        ]

    def listening(self):
        """Returns the addresses of its TCP listeners."""
        rows = subprocess.check_output([*self.prefix, "ss", "-Hltn"], text=True).splitlines()
        return [row.split()[3].rpartition(":")[0] for row in rows]

    @contextmanager
    def entered(self):
        """Moves this thread there, with the threads and processes that it starts."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as there:
            assert setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0


@contextmanager
def _host(address):
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        eventually(lambda: _namespace_of(holder.pid) != _namespace_of(os.getpid()))
        try:
            yield (host := Host(holder.pid, address))
        finally:
            for process in host.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def two_hosts():
    if missing := [name for name in ("ip", "ss", "unshare", "nsenter") if not shutil.which(name)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    trial = subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"network namespaces are not allowed here: {trial.stderr.strip()}")
    with ExitStack() as stack:
        hosts = [stack.enter_context(_host(f"10.77.0.{number}")) for number in (1, 2)]
        hosts[0].ip(f"link add eth0 type veth peer name eth0 netns {hosts[1].pid}")
        for host in hosts:
            for words in (f"addr add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                host.ip(words)
        yield hosts
