"""Speculation as the commands show it."""

import json
import shutil
from pathlib import Path

import pytest

from support.commands import metrics, tune, up
from tune.engine import ConfigError
from tune.tuner.deploy.plan.layout import Layout
from tune.tuner.deploy.plan.revision import capture_desired_state
from tune.tuner.recipe import files, fingerprints
from tune.tuner.recipe.vllm.convert import import_recipe
from tune.tuner.search.space import Space, can_be_simulated


def recipe_of(drafts, *overrides):
    return files.load([str(drafts / "target"), "cache.memory=48MiB", *overrides]).recipe


def drafting(drafts, method="draft", folder="draft"):
    return [f"speculative.method={method}", f"speculative.model={drafts / folder}", "speculative.adaptive=false"]


@pytest.mark.slow
def test_the_server_counts_drafts_and_the_benchmarks_show_them(drafts):
    arguments = [str(drafts / "target"), "cache.memory=16MiB", *drafting(drafts)]
    with up(*arguments) as server:
        command = ["bench", "serve", *arguments, "--base-url", server.url, "--num-prompts", "5", "--qps", "50"]
        shown, result = tune(*command).stdout, json.loads(tune(*command, "--json").stdout)
        counted = metrics(server.url)
    assert "tokens accepted" in shown and "Random prompts say nothing" in shown
    assert 0 < result["spec_decode_num_drafts"] < counted["vllm:spec_decode_num_drafts_total"]
    assert result["spec_decode_num_drafts"] + result["spec_decode_accepted_tokens"] in range(5 * 14, 5 * 15 + 1)
    assert (
        0 < counted["vllm:spec_decode_num_accepted_tokens_total"] < counted["vllm:spec_decode_num_draft_tokens_total"]
    )
    assert "tokens accepted" in tune("bench", "throughput", *arguments, "--num-prompts", "5").stdout


@pytest.mark.parametrize(("method", "folder"), [("draft", "draft"), ("eagle", "eagle3"), ("medusa", "medusa")])
def test_the_plan_counts_the_draft_s_weights_and_cache(make_llm, drafts, method, folder):
    recipe = recipe_of(drafts, *drafting(drafts, method, folder))
    plain, layout = (Layout.of(each, drafts / "target") for each in (recipe_of(drafts), recipe))
    on_disk = (drafts / folder / "model.safetensors").stat().st_size
    assert layout.footprint.weight_bytes - plain.footprint.weight_bytes == pytest.approx(on_disk, rel=0.03)
    assert layout.cache.num_blocks == plain.cache.num_blocks * 6 // {"draft": 12, "eagle": 7, "medusa": 6}[method]
    assert layout.cache.num_blocks == make_llm(recipe.engine, cache_memory="48MiB").info.num_blocks


def test_heads_that_were_trained_again_restart_a_deployment_and_void_a_certificate(drafts, tmp_path):
    shutil.copytree(drafts / "eagle3", tmp_path / "heads")
    recipe = recipe_of(drafts, *drafting(tmp_path, "eagle", "heads"))
    before = capture_desired_state(recipe, drafts / "target").file_stamps, fingerprints.of(recipe).settings
    shutil.copy(drafts / "eagle3-layers/model.safetensors", tmp_path / "heads")
    assert capture_desired_state(recipe, drafts / "target").file_stamps != before[0]
    assert before[1] != fingerprints.of(recipe).settings != fingerprints.of(recipe_of(drafts)).settings


def test_a_search_space_has_the_method_and_the_length_and_cannot_be_simulated(drafts):
    recipe = recipe_of(drafts, *drafting(drafts))
    choices = Space.of(recipe).choices
    assert (choices["speculative.method"], choices["speculative.num_speculative_tokens"]) == (
        ["draft", "none", "ngram"],
        [4, 2, 8],
    )
    asked = recipe_of(drafts, "search.space.speculative.method=[none, ngram]")
    assert can_be_simulated(recipe_of(drafts)) and not can_be_simulated(recipe) and not can_be_simulated(asked)
    assert asked.changed(Space.of(asked).own).speculative.method == "none"
    with pytest.raises(ConfigError, match=r"needs speculative\.model"):
        recipe_of(drafts, "search.space.speculative.method=[draft]")


@pytest.mark.slow
@pytest.mark.alone
def test_a_search_tunes_speculation_by_measuring(drafts):
    done = tune(
        "search", drafts / "target", "cache.memory=16MiB", *drafting(drafts), "--slo", "p50_e2e=2s", "--budget", "40s"
    )
    assert done.returncode in (0, 4) and "Random prompts say nothing" in done.stderr, done.stderr
    assert files.load([str(next(Path().glob("*.tuned.yaml")))]).recipe.speculative.model == str(drafts / "draft")


def test_vllm_s_setting_carries_over():
    config = '{"method": "eagle3", "model": "a/heads", "num_speculative_tokens": 3}'
    settings = import_recipe([f"vllm serve a/b --speculative-config '{config}'"], None).recipe.speculative
    assert (settings.method, settings.model, settings.num_speculative_tokens) == ("eagle", "a/heads", 3)
    for config, method in (
        ('{"model": "a/EAGLE-8B", "draft_tensor_parallel_size": 1}', "eagle"),
        ('{"model": "ngram", "prompt_lookup_min": 5}', "ngram"),
        ('{"model": "a/small"}', "draft"),
    ):
        recipe = import_recipe([f"vllm serve a/b -tp 2 -pp 3 -dp 4 --speculative-config '{config}'"], None).recipe
        assert (recipe.speculative.method, recipe.parallel.tensor, recipe.num_workers) == (method, 2, 24)
