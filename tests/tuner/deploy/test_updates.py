"""`tune up` on a deployment that is already running."""

import json
import os
import shutil
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from support.clients import checked_load, long_request, steady_load, stream, texts_of
from support.commands import ENDLESS, ENGINE, eventually, is_gone, ps, tune, up
from support.models import save_llama
from tune.engine import ConfigError
from tune.kernels import host
from tune.tuner.commands.loading import load_recipe
from tune.tuner.deploy.plan.changes import Spec, compare, wanted_here
from tune.tuner.deploy.plan.plan import Plan
from tune.tuner.recipe import files

SLOT_SERVER = str(Path(__file__).parents[2] / "support/slot_server.py")


def pids(name):
    return {each["role"]: each["pid"] for each in ps()[name]["processes"] if not each["is_draining"]}


@pytest.mark.alone
def test_under_load_an_update_and_then_a_kill_fail_no_request_and_change_no_text(tiny):
    with up(tiny, "cache.memory=16MiB") as server:
        first = server.child(ENGINE)
        with checked_load(server.url) as goes_on:
            result = tune("up", "cache.block_size=32")
            assert result.returncode == 0 and "cache.block_size: 16 → 32" in result.stderr
            eventually(lambda: is_gone(first))
            goes_on()
            server.child(ENGINE).kill()
        assert ps()["tiny"]["restarts"] == 1


def test_live_knobs_change_in_place_and_an_unchanged_recipe_changes_nothing(tiny):
    settings = [tiny, "cache.memory=16MiB", "server.port=0"]
    with up(*settings) as server:
        before = pids("tiny")
        assert "is up to date" in tune("up", *settings).stdout

        def urgent():
            return httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "priority": -1}).status_code

        assert urgent() == 400
        live = ["scheduler.policy=priority", "scheduler.max_num_seqs=2", "slo.p99_e2e=1h", "logs.format=json"]
        plan = json.loads(tune("plan", *settings, *live, "--json").stdout)
        assert plan["action"] == "live" and "scheduler.max_num_seqs: 64 → 2" in plan["changes"]
        assert "updated in place" in tune("up", *settings, *live).stdout
        assert urgent() == 200 and pids("tiny") == before
        with stream(server.url, long_request(1000, n=128)):
            assert httpx.get(f"{server.url}/metrics").text.count('running{engine="0",model_name="' + tiny + '"} 2.0')
        eventually(lambda: ps()["tiny"]["within_slo"] == 1)
        assert load_recipe([]).recipe.scheduler.max_num_seqs == 2
        assert json.loads(tune("logs", "-n", "1").stdout)["level"] == "info"


def test_a_new_model_takes_over_and_one_that_does_not_start_leaves_the_old_serving(tiny):
    save_llama("other", num_hidden_layers=1)
    shutil.copytree(tiny, "broken")
    Path("broken/model.safetensors").write_bytes(b"nonsense")
    with up(tiny, "cache.memory=16MiB") as server:

        def served():
            return httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}).json()["model"]

        before = pids("tiny")
        result = tune("up", "model.name=./broken")
        assert result.returncode == 2 and "The old engine keeps serving" in result.stderr
        assert (served(), pids("tiny"), ps()["tiny"]["state"]) == (tiny, before, "ready")

        result = tune("up", "model.name=./broken", "--recreate")
        assert result.returncode == 2 and "serving again" in result.stderr and served() == tiny

        assert tune("up", "model.name=./other").returncode == 0 and served() == "./other"
        os.utime("other/model.safetensors")
        assert "model.name: its files have changed" in tune("plan").stdout


def test_a_long_request_outlives_the_update_and_the_grace_period_on_its_old_engine():
    patient, body = ["lifecycle.grace_period=1s", "lifecycle.freeze_timeout=1h"], long_request(800)
    with up(*ENDLESS, *patient) as server, stream(server.url, body) as events:
        (old := server.child(ENGINE)).suspend()
        assert "still finishing" in tune("up", "device.threads=1").stderr
        with stream(server.url, body) as on_the_new_engine:
            expected = texts_of(on_the_new_engine)
        old.resume()
        assert texts_of(events) == expected
        eventually(lambda: len(ps()["files"]["processes"]) == 2)


@pytest.mark.alone
def test_two_engines_that_cannot_both_fit_need_recreate(tiny, monkeypatch):
    with up(tiny, "cache.memory=16MiB") as server:
        before = pids("tiny")
        monkeypatch.setattr(host, "available_memory_bytes", lambda: 400 << 20)
        plan = Plan.of(load_recipe(["cache.block_size=32"]).recipe)
        with pytest.raises(ConfigError, match=r"only 400\.0 MiB is available\. Add --recreate"):
            plan.update(False, print)
        assert pids("tiny") == before
        with steady_load(server.url, [long_request(5)], clients=1) as outcomes:
            assert plan.update(True, print).status.info.block_size == 32
        assert not any(map(psutil.pid_exists, before.values()))
        assert not [outcome for _, outcome in outcomes if isinstance(outcome, Exception)]


def test_an_external_server_is_restarted_and_recreated(temporary):
    external = {"command": [sys.executable, SLOT_SERVER, "{port}", "{slots}"], "params": {"slots": 1}}
    Path("recipe.yaml").write_text(
        json.dumps({"name": "recipe", "model": {"name": "m"}, "external": external, "server": {"port": 0}})
    )
    assert tune("up", "-d").returncode == 0
    url, guard = ps()["recipe"]["url"], psutil.Process(pids("recipe")["server"])
    (first,) = guard.children()
    guard.kill()
    eventually(lambda: (ps()["recipe"]["restarts"], ps()["recipe"]["state"]) == (1, "ready"))
    assert is_gone(first)
    changed = [f"server.port={httpx.URL(url).port}", "external.params.slots=2"]
    assert "--recreate" in tune("up", *changed).stderr
    assert tune("up", *changed, "--recreate").returncode == 0 and httpx.get(f"{url}/health").status_code == 200

    supervisor = psutil.Process(ps()["recipe"]["pid"])
    children = supervisor.children(recursive=True)
    supervisor.kill()
    eventually(lambda: all(map(is_gone, children)))
    assert list(temporary.glob("tune-*")) == []


@pytest.mark.parametrize(
    ("override", "action"),
    [
        ("scheduler.max_num_seqs=8", "none"),
        ("scheduler.max_num_seqs=64", "live"),
        ("scheduler.max_num_seqs=65", "replace"),
        ("scheduler.max_queue=5000", "live"),
        ("workload.columns.time=t", "live"),
        ("lifecycle.grace_period=1s", "live"),
        ("cache.prefix_caching=no", "replace"),
        ("server.port=9", "replace"),
        ("server.host=0.0.0.0", "recreate"),
    ],
)
def test_what_a_change_takes(override, action):
    def spec(*overrides):
        return Spec.of(wanted_here(files.load(["a/b", *overrides]).recipe, None))

    old, started_with = spec("scheduler.max_num_seqs=8"), spec().recipe.scheduler
    assert compare(old, spec("scheduler.max_num_seqs=8", override), started_with, 8000).action == action


def test_a_change_in_place_keeps_the_surroundings_of_the_start(monkeypatch):
    recipe = files.load(["a/b"]).recipe
    monkeypatch.setenv("TUNE_API_KEY", "first")
    old = Spec.of(wanted_here(recipe, None))
    monkeypatch.chdir("/")
    monkeypatch.setenv("PATH", "/elsewhere")
    monkeypatch.setenv("TUNE_API_KEY", "second")
    adjusted = old.updated_in_place(Spec.of(wanted_here(recipe, None), old))
    assert (adjusted.api_key, adjusted.desired.cwd) == ("second", old.desired.cwd)
    assert adjusted.desired.environment["PATH"] == old.desired.environment["PATH"]


def test_an_external_server_gets_a_new_key_only_by_a_restart(monkeypatch):
    recipe = files.load(["llamacpp"]).recipe
    old = Spec.of(wanted_here(recipe, None))
    monkeypatch.setenv("TUNE_API_KEY", "new")
    assert compare(old, Spec.of(wanted_here(recipe, None), old), recipe.scheduler, 8000).action == "recreate"
