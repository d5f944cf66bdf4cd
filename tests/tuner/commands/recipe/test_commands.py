"""The commands that list, copy, check and export recipes."""

import json
from pathlib import Path

import yaml

from support.commands import tune
from tune.tuner.recipe import files


def test_ls_and_cp_give_a_recipe_of_ones_own_and_overwrite_nothing(repository):
    assert [each["name"] for each in json.loads(tune("ls", "--json").stdout)["recipes"]] == files.built_in_names()
    assert tune("cp", "llama8b").returncode == 0
    assert Path("llama8b.yaml").read_text() == (repository / "recipes/llama8b.yaml").read_text()
    assert tune("cp", "smollm2", "llama8b.yaml").returncode == 2 and "Llama" in Path("llama8b.yaml").read_text()
    assert tune("cp", "a/b", "llama8b.yaml", "--force").returncode == 0
    copied = files.load(["llama8b.yaml"]).recipe
    assert (copied.name, copied.model.name) == ("llama8b", "a/b")


def test_validate_names_the_local_files_that_are_missing():
    Path("here").mkdir()
    result = tune("validate", "smollm2", "lora.adapters={a: ./here, b: ./gone}", "workload.dataset=trace.csv")
    missing = [line.split(":")[0] for line in result.stderr.splitlines() if "does not exist" in line]
    assert (result.returncode, missing) == (0, ["lora.adapters.b", "workload.dataset"])


def test_validate_can_require_a_certificate():
    result = tune("validate", "smollm2", "--require-certificate")
    assert result.returncode == 4 and "no certificate" in result.stderr


def test_an_export_goes_to_stdout_or_to_a_new_file(tiny):
    printed = tune("export", "k8s", tiny).stdout
    assert "Service" in [manifest["kind"] for manifest in yaml.safe_load_all(printed)]
    assert [tune("export", "k8s", tiny, "--out", "k8s.yaml").returncode for _ in range(2)] == [0, 2]
    assert Path("k8s.yaml").read_text() == printed
