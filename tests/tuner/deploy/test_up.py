"""`tune up` with real processes and signals."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest

from support.commands import TUNE, eventually, is_gone, ps, tune, up
from support.scripted_server import scripted_server
from tune.engine import EngineError
from tune.tuner.deploy.registry import records as registry
from tune.tuner.storage import home as state


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_nothing_behind(tiny, temporary, number):
    with up(tiny, "cache.memory=16MiB") as server:
        assert "Loading weights" in server.output and "native (" in server.output and "16.0 MiB" in server.output
        assert [record.url for record in registry.running()] == [server.url]
        assert len(list(temporary.glob("tune-*"))) == 1
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(number)
        assert server.end() == (-9 if number == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, children)), timeout_s=10 if number == signal.SIGKILL else 0)
        assert "Traceback" not in server.output
    assert len(children) == 2
    assert registry.running() == list(state.home().rglob("*.json")) == list(temporary.glob("tune-*")) == []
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


def test_deployments_run_side_by_side_in_the_background(tiny, temporary):
    common = [tiny, "cache.memory=16MiB", "-d"]
    assert "tune down one" in tune("up", *common, "name=one", "server.port=0").stderr
    first = ps()["one"]
    assert httpx.get(f"{first['url']}/health").status_code == 200  # as soon as the command has returned

    clash = tune("up", *common, "name=two", f"server.port={httpx.URL(first['url']).port}")
    assert clash.returncode == 1 and "taken by the deployment one" in clash.stderr and "Loading" not in clash.stderr
    assert tune("up", *common, "name=two", "server.port=0").returncode == 0
    assert [line.split()[:2] for line in tune("ps").stdout.splitlines()[1:]] == [["one", "ready"], ["two", "ready"]]
    assert tune("down").returncode == tune("logs").returncode == 2

    assert tune("down", "one").returncode == 0
    assert list(ps()) == ["two"] and not any(psutil.pid_exists(each["pid"]) for each in first["processes"])
    assert tune("logs", "one", "-n", "1").stdout.endswith("Stopped.\n")
    assert tune("down").returncode == 0
    assert ps() == {} and list(temporary.glob("tune-*")) == []


def test_a_background_start_that_fails_gives_the_cause(tiny, tmp_path):
    shutil.copytree(tiny, "broken")
    Path("broken/model.safetensors").write_bytes(b"nonsense")
    result = tune("up", "./broken", "server.port=0", "-d")
    assert result.returncode == 2 and "model.safetensors" in result.stderr.partition("error:")[2]
    assert ps() == {} and "model.safetensors" in tune("logs", "broken").stdout

    (tmp_path / "torch.py").write_text("raise RuntimeError('a damaged install')")
    result = tune("up", tiny, "server.port=0", "-d", env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 1 and "RuntimeError: a damaged install" in result.stderr.partition("error:")[2]


def test_a_name_has_one_owner():
    with closing(registry.Claim("chat")), pytest.raises(EngineError, match="another `tune up`"):
        registry.Claim("chat")
    registry.Claim("chat").close()


def test_a_recipe_that_cannot_fit_is_refused_with_numbers_and_a_way_out():
    result = tune("up", "llama8b", "model.load_format=dummy", "model.config.num_hidden_layers=32000", "server.port=0")
    assert result.returncode == 2 and "Starting" not in result.stderr
    assert "the weights need 13002.0 GiB" in result.stderr and "model.quantization=int8" in result.stderr


def test_the_plan_foretells_the_cache_and_loads_no_torch(tiny):
    settings = [tiny, "cache.memory=3MiB", "cache.block_size=32", "model.dtype=bfloat16"]
    plan = json.loads(tune("plan", *settings, "--json").stdout)
    assert (plan["action"], plan["cache_tokens"], plan["weight_bytes"]) == ("start", 12288, 2 * plan["parameters"])
    assert (plan["requests_of_workload"], plan["requests_at_full_context"]) == (12288 // 64, 12288 // 1024)
    with up(*settings) as server:
        assert "12,288 tokens" in server.output
    imported = subprocess.run([sys.executable, "-X", "importtime", *TUNE[1:], "plan", tiny], capture_output=True).stderr
    assert b"pydantic" in imported and b"torch" not in imported and b"transformers" not in imported


def test_threads_and_cache_follow_a_containers_limits(tiny):
    """The limits are files in a mount namespace of the test's own, where a container has its cgroup."""
    files = {"cpu.max": "100000 100000", "memory.max": 2 << 30, "memory.current": 0}
    writes = "".join(f"echo {value} > /sys/fs/cgroup/{name}; " for name, value in files.items())
    prefix = ["unshare", "-rm", "sh", "-ec", f'mount -t tmpfs none /sys/fs/cgroup; {writes}exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "grep", "-q", "^0::", "/proc/self/cgroup"]).returncode:
        pytest.skip("needs a mount namespace, and cgroup v2")
    with up(tiny, prefix=prefix) as server:
        assert "1 thread)" in server.output and "KV cache: 512.0 MiB" in server.output
    report = subprocess.run([*prefix, *TUNE, "doctor"], capture_output=True, text=True).stdout
    assert "a cgroup quota of 1" in report and "a cgroup cap of 2.0 GiB" in report
    refused = subprocess.run([*prefix, *TUNE, "up", tiny, "server.port=0", "cache.memory=3GiB"], capture_output=True)
    assert refused.returncode == 2 and b"cache.memory is 3.0 GiB" in refused.stderr


def test_a_setting_from_the_file_or_the_command_line_reaches_the_engine(tiny):
    Path("recipe.yaml").write_text(f"model: {{name: {tiny}}}\ncache: {{prefix_caching: false, memory: 8MiB}}")
    with up("cache.memory=16MiB") as server:
        assert "16.0 MiB" in server.output
        for _ in range(2):
            usage = httpx.post(f"{server.url}/v1/completions", json={"prompt": [5] * 100}).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0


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


def test_without_access_a_plan_takes_the_recipes_own_sizes_and_says_so(tmp_path):
    with scripted_server(models_status=401) as gated:
        env = {"HF_ENDPOINT": gated.url, "HF_HOME": str(tmp_path / "hub")}
        sized, unsized = (tune("plan", name, "--json", env=env) for name in ("gemma3-1b", "owner/model"))
    plan = json.loads(sized.stdout)
    assert plan["parameters"] == pytest.approx(1e9, rel=0.01) and "HTTP 401" in plan["obstacle"]
    assert unsized.returncode == 1 and "HTTP 401" in unsized.stderr
