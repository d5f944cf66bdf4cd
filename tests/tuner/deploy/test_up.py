"""`tune up` with real processes and signals."""

import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from support.commands import TUNE, eventually, is_gone, tune, up
from support.scripted_server import scripted_server
from tune.tuner.deploy import registry


@pytest.fixture
def temporary(monkeypatch):
    """The folder where the command keeps its sockets. pytest's own is too long a path for one."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_nothing_behind(tiny, temporary, number):
    with up(tiny, "cache.memory=16MiB") as server:
        assert "Loading weights" in server.output and "native (" in server.output and "16.0 MiB" in server.output
        assert [record.url for record in registry.running()] == [server.url]
        assert len(list(temporary.glob("tune-*"))) == 1
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(number)
        assert server.process.wait(20) == (-9 if number == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, children)), timeout_s=10 if number == signal.SIGKILL else 0)
        assert "Traceback" not in server.process.stdout.read()
    assert len(children) == 2
    assert registry.running() == list(registry.home().rglob("*.json")) == list(temporary.glob("tune-*")) == []
    with pytest.raises(httpx.ConnectError):
        httpx.get(server.url)


def test_ctrl_c_while_loading_leaves_nothing_behind(tiny, temporary):
    with subprocess.Popen([*TUNE, "up", tiny, "server.port=0"], stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: len(psutil.Process(process.pid).children()) == 2)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=20)[1]
    eventually(lambda: all(map(is_gone, children)))
    assert list(temporary.glob("tune-*")) == []


def test_a_dead_engine_fails_its_requests_and_ends_the_deployment(tiny):
    with up(tiny, "cache.memory=16MiB") as server:
        core, api = server.child("tune.engine.core_process"), server.child("tune.engine.server.process")
        body = {"prompt": ["a"] * 16, "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as response:
            core.kill()  # after the first of two million tokens
            assert b"the engine has stopped" in response.read()
        assert server.process.wait(20) == 1
        assert "the engine was killed by signal 9" in server.process.stdout.read()
        assert is_gone(api)


def test_a_taken_port_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = tune("up", "model.name=./absent", f"server.port={taken.getsockname()[1]}")
    assert result.returncode == 1
    assert "is taken" in result.stderr and "absent" not in result.stderr.partition("error:")[2]


def test_bad_input_exits_with_2_from_the_recipe_or_the_engine(tiny):
    for override, message in [("cache.size=[b]1", "cache.size=[b]1"), ("model.max_model_len=9999", "model's is 1024")]:
        result = tune("up", tiny, "server.port=0", override)
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("hub", ["gated", "silent"])
def test_a_failed_download_says_how_to_get_access_and_what_works_now(tmp_path, hub):
    with scripted_server(models_status=401) as gated, socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = gated.url if hub == "gated" else f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub")}
        result = tune("up", "recipes/llama8b.yaml", "server.port=0", env=env, timeout=60)
    assert result.returncode == 1
    assert ("HTTP 401" if hub == "gated" else "could not be reached") in result.stderr
    for advice in ("hf auth login", "tune up smollm2", "tune up llama8b model.load_format=dummy", "noise"):
        assert advice in result.stderr
