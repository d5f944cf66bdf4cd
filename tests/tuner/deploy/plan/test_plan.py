"""What is known of a recipe before anything starts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import TUNE, tune
from support.scripted_server import scripted_server
from support.templates import BY_FORMAT
from tune.engine import ConfigError
from tune.tuner.deploy.plan.plan import Plan
from tune.tuner.recipe import files


def test_a_plan_shows_the_layout(tiny):
    layout = ["parallel={tensor: 3, pipeline: 2, data: 2}", "cluster={nodes: 2, interface: eth0}", "cache.memory=16MiB"]
    plan = json.loads(tune("plan", tiny, *layout, "--json").stdout)
    shown = [[each[key] for key in ("node", "layers", "heads", "kv_heads")] for each in plan["workers"]]
    assert shown[:4] == [[0, [0, 0], 2, 1], [0, [0, 0], 1, 1], [0, [0, 0], 3, 1], [0, [1, 1], 2, 1]]
    assert [node for node, *_ in shown] == [0] * 6 + [1] * 6
    assert plan["weight_bytes"] == sum(each["weight_bytes"] for each in plan["workers"][:6])
    assert "2 + 1 + 3 heads" in " ".join(tune("plan", tiny, *layout).stdout.split())


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ("parallel.tensor=7", "can be split only 6 ways"),
        ("parallel.pipeline=3", "only 2 layers"),
        ("parallel.pipeline=2 parallel.layers=[1,2]", "add up to 3"),
        ("parallel.layers=[1,1]", "one number for each stage"),
        ("parallel.data=1000", "memory is available"),
        ("parallel.tensor=2 cluster.nodes=2 cluster.interface=lo", "can fill only 1"),
        ("parallel.data=2 cluster.nodes=2", "need address or interface"),
        ("cluster.launcher=ray", "needs the address"),
        ("cluster.launcher=ray cluster.address=nowhere", "expected HOST:PORT"),
    ],
)
def test_an_impossible_layout_is_refused(tiny, overrides, error):
    with pytest.raises(ConfigError, match=error):
        Plan.of(files.load([tiny, *overrides.split()]).recipe)


def test_a_recipe_that_cannot_fit_is_refused_with_numbers_and_a_way_out():
    result = tune("up", "llama8b", "model.load_format=dummy", "model.config.num_hidden_layers=32000", "server.port=0")
    assert result.returncode == 2 and "Starting" not in result.stderr
    assert "the weights need 13002.0 GiB" in result.stderr and "model.quantization=int8" in result.stderr


def test_a_plan_that_does_not_fit_still_shows_what_the_model_needs():
    result = tune("plan", "kimi-k2", "model.load_format=dummy", "device.type=cpu", "--json")
    plan = json.loads(result.stdout)
    assert result.returncode == 2 and "the weights need" in result.stderr and "the weights need" in plan["obstacle"]
    assert plan["parameters"] > 10**12 and [each["heads"] for each in plan["workers"]] == [8] * 8


def test_a_plan_loads_no_torch(tiny):
    imported = subprocess.run([sys.executable, "-X", "importtime", *TUNE[1:], "plan", tiny], capture_output=True).stderr
    assert b"pydantic" in imported and b"torch._C" not in imported


@pytest.mark.parametrize(
    ("setting", "name", "source"),
    [
        ("model.tool_format=auto", "hermes", "taught"),
        ("model.chat_template=coder.jinja", "qwen3-coder", "template"),
        ("model.tool_format=lfm2", "lfm2", "recipe"),
    ],
)
def test_a_plan_says_which_tool_format_was_found(tiny, setting, name, source):
    Path("coder.jinja").write_text(BY_FORMAT["qwen3-coder"])
    found = json.loads(tune("plan", tiny, setting, "--json").stdout)["tool_format"]
    assert (found["name"], found["source"]) == (name, source)
    shown = " ".join(tune("plan", tiny, setting).stdout.split())
    assert f"{name} format" in shown and found["example"].split()[0] in shown


@pytest.mark.slow
def test_without_access_a_plan_takes_the_recipes_own_sizes_and_says_so(tmp_path):
    with scripted_server(models_status=401) as gated:
        env = {"HF_ENDPOINT": gated.url, "HF_HOME": str(tmp_path / "hub")}
        sized = tune("plan", "gemma3-1b", "--json", env=env)
        unsized = tune("plan", "owner/model", "--json", env=env)
    plan = json.loads(sized.stdout)
    assert plan["parameters"] == pytest.approx(1e9, rel=0.01) and "HTTP 401" in plan["obstacle"]
    assert unsized.returncode == 1 and "HTTP 401" in unsized.stderr
