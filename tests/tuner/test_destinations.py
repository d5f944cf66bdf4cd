"""A run's results replace nothing that is worth keeping."""

from pathlib import Path

import pytest

from support.commands import tune
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Certificate
from tune.tuner.search import certificate, job

INPUTS = {
    "base.yaml": "model: {name: ./absent}\nworkload: {dataset: prompts.jsonl}",
    "chat.yaml": "extends: base.yaml",
    "prompts.jsonl": '{"prompt": "a"}',
}


@pytest.mark.parametrize(
    "command",
    [
        "bench serve --report chat.yaml",
        "bench throughput --result-filename link",
        "search --slo p99_e2e=1s --report base.yaml",
    ],
)
def test_no_result_replaces_an_input(command):
    for name, text in INPUTS.items():
        Path(name).write_text(text)
    Path("link").symlink_to("prompts.jsonl")
    result = tune(*command.split(), "chat.yaml")
    assert result.returncode == 2 and "choose another file" in result.stderr
    assert {name: Path(name).read_text() for name in INPUTS} == INPUTS


def test_a_search_of_what_extends_a_tuned_recipe_writes_elsewhere():
    Path("chat.tuned.yaml").write_text("model: {name: a/b}")
    Path("chat.yaml").write_text("extends: chat.tuned.yaml")
    assert job.output_paths(files.load(["chat.yaml"]), None, None)[0] == Path("chat.tuned.tuned.yaml")


@pytest.mark.parametrize("earlier", ["certificate: {verdict: pass}  # mine", "model: {name: c/d}", "[not yaml"])
def test_what_a_tuned_recipe_replaces_outlasts_searches_that_do_not_pass(earlier):
    unsure = Certificate.model_construct(verdict="inconclusive", qps=1.0)
    recipe, notes = files.load(["a/b"]).recipe.model_copy(update={"certificate": unsure}), []
    (out := Path("b.tuned.yaml")).write_text(earlier)
    for _ in range(2):
        certificate.write(recipe, out, notes.append)
    assert "inconclusive" in out.read_text() and Path("b.tuned.yaml.old").read_text() == earlier
    assert notes == ["The earlier b.tuned.yaml is kept as b.tuned.yaml.old."]
