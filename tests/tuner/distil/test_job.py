"""Training heads, and serving with what was written."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import LlamaForCausalLM

from support.drafts import expected_drafts, tensors_of, watch_drafts
from support.families import save_family
from support.models import save_llama
from tune.cli import app
from tune.engine import ConfigError, SamplingParams
from tune.tuner.distil.job import train_draft
from tune.tuner.recipe import files


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    """A model whose next token is all but fixed by its last one."""
    folder = tmp_path_factory.mktemp("learnable")
    model = save_llama(folder, num_hidden_layers=6, initializer_range=0.02)
    model.model.embed_tokens.weight.data *= 30
    model.lm_head.weight.data *= 100
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def prompts():
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"{n} {chr(n)}"}) + "\n" for n in range(40, 400)))
    return "prompts.jsonl"


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves when it is read, so that a budget buys as many steps on any machine."""
    clock = SimpleNamespace(monotonic=itertools.count(0, 0.015).__next__)
    for module in ("job", "examples", "training"):
        monkeypatch.setattr(f"tune.tuner.distil.{module}.time", clock)


@pytest.mark.parametrize(
    "method", [pytest.param("medusa", marks=pytest.mark.slow), pytest.param("eagle", marks=pytest.mark.slow), "eagle3"]
)
def test_trained_heads_are_accepted_as_often_as_the_training_said(make_llm, learnable, prompts, method, ticking):
    recipe = files.load(
        [learnable, "cache.memory=64MiB", "device.threads=1", "speculative={method: none, num_speculative_tokens: 2}"]
    ).recipe
    result = train_draft(recipe, method, prompts=prompts, budget_s=14, out=Path("heads"))
    assert 11 < result.elapsed_s <= 14
    assert result.agreement[0] > 0.5 > 5 * result.untrained_agreement[0]
    settings = {"method": method, "model": "heads", "adaptive": False, "num_speculative_tokens": 2}
    llm = make_llm(learnable, speculative_config=settings)
    seen = watch_drafts(llm)
    llm.generate(
        [f"new {n}" for n in "abcdefgh"], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True), use_tqdm=False
    )
    load = llm.core.scheduler.load
    assert load.accepted_tokens > 0.4 * load.draft_tokens
    if method != "medusa":
        tensors = {
            name: each.float() if each.is_floating_point() else each for name, each in tensors_of(Path("heads")).items()
        }
        tokens, drafted = seen[3]
        assert drafted == expected_drafts(LlamaForCausalLM.from_pretrained(learnable), tensors, tokens, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"),
    [("qwen3_5_moe", "eagle3"), ("deepseek_v3", "eagle"), ("gemma4, small", "eagle3"), ("mamba2", "medusa")],
)
def test_heads_are_trained_for_any_family(make_llm, tmp_path, prompts, ticking, family, method):
    folder = tmp_path / "model"
    save_family(folder, family)
    recipe = files.load([str(folder), "cache.memory=64MiB", "device.threads=1", "model.max_model_len=24"]).recipe
    train_draft(recipe, method, prompts=prompts, budget_s=3, out=Path("heads"))
    llm = make_llm(folder, speculative_config={"method": method, "model": "heads", "adaptive": False})
    params = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    drafted, plain = (each.generate("new", params, use_tqdm=False)[0].outputs for each in (llm, make_llm(folder)))
    assert drafted == plain and llm.core.scheduler.num_draft_tokens > 0


def test_eagle_is_refused_for_a_model_without_attention(tmp_path, prompts):
    save_family(tmp_path / "model", "mamba2")
    with pytest.raises(ConfigError, match="use --method medusa"):
        train_draft(
            files.load([str(tmp_path / "model")]).recipe, "eagle", prompts=prompts, budget_s=3, out=Path("heads")
        )


def run_command(capsys, *arguments):
    """Runs `tune train-draft` in this process, where the clock can be replaced. Returns what it printed."""
    with pytest.raises(SystemExit, match=r"^0$"):
        app(["train-draft", *arguments, "--method", "medusa", "--budget", "10s", "--out", "heads"])
    return capsys.readouterr()


def test_the_command_reports_progress_and_replaces_only_its_own_heads(learnable, prompts, ticking, capsys):
    printed = run_command(capsys, learnable, "cache.memory=64MiB", "--prompts", prompts)
    assert "Answering: " in printed.err and "Training: pass" in printed.err
    assert f"speculative.method=medusa speculative.model={Path('heads').resolve()}" in printed.out
    recipe = files.load([learnable]).recipe
    for out, force, message in [("heads", False, "add --force"), (learnable, True, "holds no heads that tune trained")]:
        with pytest.raises(ConfigError, match=message):
            train_draft(recipe, "medusa", prompts=prompts, budget_s=10, out=Path(out), force=force)


@pytest.mark.slow
def test_a_recipe_with_the_slo_policy_can_be_trained_on(learnable, prompts, ticking, capsys):
    settings = ["cache.memory=64MiB", "scheduler={policy: slo, shed: true}", "slo.p99_ttft=1ms"]
    assert json.loads(run_command(capsys, learnable, *settings, "--prompts", prompts, "--json").out)["answers"] > 5


def test_what_cannot_be_trained_is_refused_before_the_model_loads(tiny, prompts):
    for overrides, method, file, message in [
        ([], "eagle", None, "this needs text"),
        ([], "eagle3", prompts, "at least 3 layers"),
        (["model.load_format=dummy"], "eagle", prompts, "real weights"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train_draft(files.load([tiny, *overrides]).recipe, method, prompts=file, budget_s=10, out=Path("heads"))
    assert not Path("heads").exists()


@pytest.mark.slow
def test_a_parallel_recipe_and_a_short_file_that_is_repeated_often_can_be_trained_on(tiny, ticking, capsys):
    Path("few.jsonl").write_text("".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(3)))
    settings = ["cache.memory=16MiB", "model.max_model_len=24", "parallel.pipeline=2"]
    result = json.loads(run_command(capsys, tiny, *settings, "--prompts", "few.jsonl", "--json").out)
    assert result["judged_answers"] == 1 and result["answers"] > 20
