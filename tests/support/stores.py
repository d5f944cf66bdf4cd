"""Real KV stores."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from support.commands import eventually


def _answers(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def real_redis():
    """Yields its URL."""
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("needs valkey-server or redis-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", "hunter2", "--save", ""]
    with subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: _answers(port))
            yield f"redis://:hunter2@127.0.0.1:{port}"
        finally:
            server.kill()
