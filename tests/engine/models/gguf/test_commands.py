"""The commands, given a GGUF."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from support.commands import API_SERVER, tune, up
from support.gguf_files import SPLIT
from tune.engine import SamplingParams
from tune.engine.errors import ConfigError
from tune.engine.models.loading import hub
from tune.engine.models.lora.lora_files import notes_on
from tune.engine.protocol import Adapter
from tune.tuner.deploy.plan.revision import Revision, capture_desired_state
from tune.tuner.distil.job import train_draft
from tune.tuner.recipe import files, fingerprints


def test_a_file_is_taken_for_a_model_and_names_the_recipe(samples):
    assert files.load([str(samples / SPLIT.format(2))]).recipe.name == "experts-Q4_K_M"
    without_suffix = files.load([shutil.copy(samples / "mixed.gguf", "sha256-0123")]).recipe
    assert hub.locate(without_suffix.model) == Path("sha256-0123").resolve()
    assert files.missing_paths(files.load(["absent.gguf"]).recipe) == {"model.name": "absent.gguf"}
    assert files.missing_paths(files.load(["owner/model:folder/file.gguf"]).recipe) == {}


def test_a_plan_sizes_the_weights_as_the_file_does_and_loads_no_torch(samples):
    code = (
        "import sys; from tune.tuner.deploy.plan.plan import Plan; from tune.tuner.recipe import files\n"
        "plan = Plan.of(files.load(sys.argv[1:]).recipe)\n"
        "print(plan.footprints[0][0].weight_bytes, sys.modules.keys() & ('torch', 'transformers'))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, samples / SPLIT.format(1)], text=True).split()
    file_bytes = sum(file.stat().st_size for file in samples.glob("experts-*"))
    assert 0.85 * file_bytes < int(output[0]) < file_bytes and output[1] == "set()"


@pytest.mark.parametrize("knob", ["model.name", "speculative.model"])
def test_a_change_to_any_part_is_noticed(samples, knob):
    for file in samples.glob("experts-*"):
        shutil.copy(file, ".")
    other = str(samples / "mixed.gguf")
    recipe = files.load([other, f"speculative={{method: draft, model: {other}}}", f"{knob}={SPLIT.format(1)}"]).recipe
    revision = Revision.of(capture_desired_state(recipe, hub.locate(recipe.model)))
    before = fingerprints.of(recipe)
    revision.require_same_files(knob)
    with open(SPLIT.format(3), "r+b") as last:
        last.seek(-64, os.SEEK_END)
        last.write(b"other weights")
    assert fingerprints.of(recipe) != before
    with pytest.raises(ConfigError, match="have changed"):
        revision.require_same_files(knob)


def test_an_adapters_base_is_recognised_in_a_ggufs_name():
    adapters = {"a": Adapter(source="a", revision="main", stamp="", digest="", base_model="owner/Model-8B")}
    for name in ("./Model-8B.Q4_K_M.gguf", "someone/Model-8B-GGUF:Q4_K_M"):
        assert notes_on(adapters, name, None) == []
    assert notes_on(adapters, "./Model-8B-Instruct.Q4_K_M.gguf", None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The GGUF's")
def test_heads_are_trained_on_a_quantized_file_and_draft_for_it(make_llm, samples, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(0, 0.03).__next__)  # so that the budget buys as many steps
    for module in ("job", "examples", "training"):
        monkeypatch.setattr(f"tune.tuner.distil.{module}.time", clock)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"{n} {chr(n)}"}) + "\n" for n in range(40, 400)))
    model = str(samples / "mixed.gguf")
    recipe = files.load([model, "cache.memory=16MiB", "device.threads=1"]).recipe
    result = train_draft(recipe, "eagle", prompts="prompts.jsonl", budget_s=14, out=Path("heads"))
    assert result.agreement[0] > result.untrained_agreement[0]
    greedy = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    drafting = make_llm(model, speculative_config={"method": "eagle", "model": "heads", "adaptive": False})
    answers = [llm.generate("the", greedy, use_tqdm=False)[0].outputs for llm in (drafting, make_llm(model))]
    assert answers[0] == answers[1] and drafting.core.scheduler.load.draft_tokens


@pytest.mark.slow
def test_up_serves_a_file_and_its_api_server_has_no_torch(samples):
    shutil.copy(samples / "mixed.gguf", "model.Q4_K_M.gguf")
    with up("model.Q4_K_M.gguf", "cache.memory=16MiB") as server:
        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        body = {
            "messages": [{"role": "user", "content": "hello"}],
            "tools": [{"type": "function", "function": {"name": "answer", "parameters": schema}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "seed": 0,
        }
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).raise_for_status().json()
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]).keys() == {"ok"}
        assert not any("libtorch" in each.path for each in server.child(API_SERVER).memory_maps())
    manifests = tune("export", "k8s", "model.Q4_K_M.gguf", "--image", "tune")
    assert manifests.returncode == 0 and "model.name is a path on this machine" in manifests.stderr
