"""A head and its nodes as threads of this process, on the loopback interface."""

import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.children import ENGINE
from tune.engine.runtime.messages import LaunchArgs
from tune.engine.runtime.nodes import LaunchContext, LocalNode
from tune.engine.runtime.wire import key_of
from tune.tuner.deploy.cluster.headless import HeadLauncher, cluster_key, serve_as_node, shared_settings
from tune.tuner.deploy.cluster.node_agent import NodeAgent
from tune.tuner.deploy.cluster.on_ray import _bundle
from tune.tuner.recipe import files

KEY = key_of("a secret that is long enough")


def recipe_of(*arguments):
    return files.load(list(arguments)).recipe


@pytest.fixture
def arguments(tiny):
    """Those of a recipe with a replica on each of two machines."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        _, port = free.getsockname()
    return [tiny, "parallel.data=2", f"cluster={{nodes: 2, address: '127.0.0.1:{port}'}}"]


@contextmanager
def head_of(recipe):
    with closing(HeadLauncher(recipe, KEY, "", lambda _: None)) as head:
        yield head


def run_node(recipe, name="node 1", key=KEY, say=lambda _: None):
    agent = NodeAgent(name=name, settings=shared_settings(recipe), own_host="127.0.0.1", key=key, say=say)
    agent.run(recipe.cluster.address, timeout_s=30, rejoins=False)


def node_for(launcher, recipe, slot):
    with launcher.place(recipe, slot, lambda _: None, threading.Event()) as ((node, _),):
        return node


def test_a_node_joins_refuses_other_weights_and_ends_with_its_head(arguments, sentencepiece_model):
    recipe = recipe_of(*arguments)
    said = []
    events = queue.SimpleQueue()
    with ThreadPoolExecutor() as pool, head_of(recipe) as head:
        running = pool.submit(run_node, recipe_of(*arguments, "scheduler.max_queue=7"), say=said.append)
        assert isinstance(node_for(head, recipe, 0), LocalNode)
        node = node_for(head, recipe, 1)
        launch = LaunchArgs(config_json=recipe.model_dump_json(include={"model"}))
        node.start(ENGINE, launch, LaunchContext(recipe, str(sentencepiece_model)), events.put)
        assert "on node 1, the files of" in str(events.get(timeout=30).error)
    running.result()
    assert said == [
        f"Joined {recipe.cluster.address} as node 1, from 127.0.0.1",
        "The head has stopped the deployment.",
    ]
    with pytest.raises(EngineError, match="was dismissed"):
        node.start(ENGINE, launch, LaunchContext(recipe, None), events.put)


def test_a_node_is_told_why_it_is_refused(arguments):
    recipe = recipe_of(*arguments, "cluster.join_timeout=100ms")
    with head_of(recipe) as head:
        with pytest.raises(ConfigError, match="another TUNE_CLUSTER_SECRET"):
            run_node(recipe, key=key_of("another secret, just as long"))
        with pytest.raises(ConfigError, match=r"the head's cluster\.nodes is 2"):
            run_node(recipe, name="node 2")
        with pytest.raises(ConfigError, match=r'node 1 at 127\.0\.0\.1 was refused: model\.dtype is "float16" there'):
            run_node(recipe_of(*arguments, "model.dtype=float16"))
        with pytest.raises(EngineError, match="node 1 did not join"):
            node_for(head, recipe, 1)


def test_a_headless_node_needs_a_rank_and_a_long_secret(arguments):
    with pytest.raises(ConfigError, match="--node-rank from 1 to 1"):
        serve_as_node(recipe_of(*arguments), 2, None, print)
    with pytest.raises(ConfigError, match="at least 16 characters"):
        cluster_key({"TUNE_CLUSTER_SECRET": "short"})


def test_ray_is_asked_for_gpus_where_it_has_any_and_else_for_a_stated_number_of_cores():
    recipe = recipe_of("a/b", "parallel.tensor=2", "device.threads=3")
    assert _bundle(recipe, {"CPU": 8}) == {"CPU": 6}
    assert _bundle(recipe, {"CPU": 8, "GPU": 4}) == {"CPU": 2, "GPU": 2}
    with pytest.raises(ConfigError, match=r"set device\.threads"):
        _bundle(recipe_of("a/b"), {"CPU": 8})
