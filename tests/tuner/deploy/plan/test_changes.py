"""Which kind of update a change of the recipe takes."""

import pytest

from support.deployments import revision_of
from tune.tuner.deploy.plan.changes import compare, keeps_replica

PORT = 8000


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
    """The engine was started with max_num_seqs at 64, which has since been lowered in place."""
    ceilings = revision_of("a/b").recipe.scheduler
    old = revision_of("a/b", "scheduler.max_num_seqs=8")
    new = revision_of("a/b", "scheduler.max_num_seqs=8", override)
    assert compare(old, new, ceilings, PORT).action == action


@pytest.mark.parametrize(
    ("before", "after", "action", "keeps_the_first"),
    [
        ("parallel.data=2", "parallel.data=3", "roll", False),  # its share of the cores shrinks
        ("device.threads=1", "device.threads=1 parallel.data=3", "roll", True),
        ("parallel.data=2", "parallel.data=2 cache.block_size=32", "roll", False),
        ("parallel.data=2", "parallel.data=2 scheduler.max_num_seqs=8", "live", True),
        ("parallel.data=2", "parallel.data=2 parallel.tensor=2", "replace", False),
        ("parallel.data=2 device.ids=[0,1]", "parallel.data=2 device.ids=[1,2]", "replace", False),
        ("parallel.tensor=2", "parallel.tensor=2 cache.block_size=32", "replace", False),
    ],
)
def test_what_a_change_of_the_layout_takes(before, after, action, keeps_the_first):
    old = revision_of("a/b", *before.split())
    new = revision_of("a/b", *after.split())
    assert compare(old, new, old.recipe.scheduler, PORT).action == action
    assert keeps_replica(old, new, old.recipe.scheduler, 0, is_on_gpu=False) == keeps_the_first


def test_a_change_in_place_keeps_the_environment_and_folder_of_the_start(monkeypatch):
    monkeypatch.setenv("TUNE_API_KEY", "first")
    old = revision_of("a/b")
    monkeypatch.chdir("/")
    monkeypatch.setenv("PATH", "/elsewhere")
    monkeypatch.setenv("TUNE_API_KEY", "second")
    updated = old.updated_in_place(revision_of("a/b", previous=old))
    assert (updated.api_key, updated.desired.cwd) == ("second", old.desired.cwd)
    assert updated.desired.environment["PATH"] == old.desired.environment["PATH"]


def test_an_external_server_gets_a_new_key_only_by_a_restart(monkeypatch):
    old = revision_of("llamacpp")
    monkeypatch.setenv("TUNE_API_KEY", "new")
    new = revision_of("llamacpp", previous=old)
    assert compare(old, new, old.recipe.scheduler, PORT).action == "recreate"
