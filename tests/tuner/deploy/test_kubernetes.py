"""`tune export k8s`, whose manifests are checked against the schemas of Kubernetes."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.commands import tune
from tune.engine import ConfigError
from tune.tuner.deploy.kubernetes import export
from tune.tuner.recipe import files


def is_valid(file):
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", file]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode == 0 and "WARN" not in result.stdout + result.stderr


def pods_of(text):
    objects = list(yaml.safe_load_all(text))
    return objects[0]["data"]["recipe.yaml"], [
        each["spec"]["template"]["spec"] for each in objects if "template" in each.get("spec", {})
    ]


def test_the_disk_holds_what_is_downloaded_and_what_int4_keeps():
    def disk_gb(*overrides, **config):
        recipe = files.load(["llama8b", *overrides]).recipe
        recipe = recipe.changed({"model.config": recipe.model.config | config})
        _, (pod,) = pods_of(export(recipe, "tune:1", on_gpus=False).text)
        return (int(pod["containers"][0]["resources"]["requests"]["ephemeral-storage"][:-2]) << 20) / 1e9

    wide = disk_gb()
    assert 4.9 < disk_gb("model.quantization=int4") - wide < 5.7
    assert 7 < wide - disk_gb(quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"}) < 8


def test_the_70b_recipe_becomes_a_head_and_a_node_with_eight_gpus_each():
    result = tune("export", "k8s", "llama70b", "--image", "registry.example/tune:1", "--out", "k8s.yaml")
    assert "must hold TUNE_CLUSTER_SECRET" in result.stderr and is_valid("k8s.yaml")
    text = Path("k8s.yaml").read_text()
    recipe, (head, node) = pods_of(text)
    assert [pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] for pod in (head, node)] == ["8", "8"]
    for pod in (head, node):  # 70 billion weights of two bytes
        assert 141e9 < int(pod["containers"][0]["resources"]["requests"]["ephemeral-storage"][:-2]) << 20 < 170e9
    assert node["containers"][0]["command"][-2:] == ["--head", "llama70b-head:7460"]
    assert {"startupProbe", "readinessProbe", "livenessProbe"} <= set(head["containers"][0])
    assert files.parse(recipe, "the ConfigMap", {}).server.host == "0.0.0.0"
    Path("wrong.yaml").write_text(text.replace("readinessProbe", "readyProbe"))
    assert not is_valid("wrong.yaml")


def test_a_cpu_pod_reserves_what_its_recipe_then_takes_and_keeps_variables_out(tiny, monkeypatch):
    monkeypatch.setenv("NAME", "hidden")
    given = [tiny, "name=9_Lives", "parallel.data=2", "lifecycle.grace_period=2m", "server.served_model_name=${NAME}"]
    exported = export(files.load(given).recipe, "tune", None)
    Path("k8s.yaml").write_text(exported.text)
    recipe, (pod,) = pods_of(exported.text)
    assert is_valid("k8s.yaml") and "hidden" not in exported.text and "name: tune-9-lives" in exported.text
    limits = pod["containers"][0]["resources"]["limits"]
    assert limits["cpu"] == "9" and int(limits["memory"].removesuffix("Mi")) > 4096 and "threads: 4" in recipe
    assert pod["terminationGracePeriodSeconds"] > 125 and any("mount it" in note for note in exported.notes)


@pytest.mark.parametrize("given", [["llamacpp"], ["llama70b", "cluster={launcher: ray, address: 'a:1'}"]])
def test_only_tunes_own_processes_are_exported(given):
    with pytest.raises(ConfigError, match="tune's own engine"):
        export(files.load(given).recipe, "tune", None)


@pytest.mark.parametrize("url", ["redis://:hunter2@kv:6379", "rediss://me:hunter2@kv", "unix:///kv?password=hunter2"])
def test_a_stores_password_goes_to_the_secret(tiny, url):
    exported = export(files.load([tiny, "cache.offload=store", f"kv_store.url={url}"]).recipe, "tune", None)
    recipe, (pod,) = pods_of(exported.text)
    assert "hunter2" not in exported.text + str(exported.notes) and "must hold KV_STORE_PASSWORD" in str(exported.notes)
    (variable,) = (each for each in pod["containers"][0]["env"] if each["name"] == "KV_STORE_PASSWORD")
    assert variable["valueFrom"]["secretKeyRef"]["optional"] is False
    assert files.parse(recipe, "the ConfigMap", {"KV_STORE_PASSWORD": "hunter2"}).kv_store.url == url


@pytest.mark.parametrize("url", ["rediss://kv:6379/0?username=app@corp.com&password=${A}", "redis://:${A}${A}@kv"])
def test_a_url_whose_password_is_a_variable_stays_as_it_is(tiny, monkeypatch, url):
    monkeypatch.setenv("A", "hunter2")
    exported = export(files.load([tiny, "cache.offload=store", f"kv_store.url={url}"]).recipe, "tune", None)
    assert yaml.safe_load(pods_of(exported.text)[0])["kv_store"]["url"] == url
