"""Several replicas, ranks and API servers on one machine."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from support.clients import checked_load, long_request, send_raw
from support.commands import API_SERVER, ENDLESS, ENGINE, WORKER, eventually, is_gone, metrics, ps, samples, tune, up
from tune.engine import ConfigError
from tune.tuner.deploy.plan.changes import Spec, compare, keeps_replica, wanted_here
from tune.tuner.deploy.plan.plan import Plan
from tune.tuner.recipe import files

SMALL = ["cache.memory=16MiB", "device.threads=1", "name=r"]


def engines():
    return {each["replica"]: each["pid"] for each in ps()["r"]["processes"] if each["role"] == "engine"}


def running_by_replica(url):
    return [each.value for each in samples(url) if each.name == "tune_replica_requests_running"]


@pytest.mark.alone
def test_under_load_replicas_are_added_lost_replaced_in_turn_and_drained(tiny):
    with up(tiny, *SMALL) as server, checked_load(server.url) as goes_on:
        first, api_server = engines()[0], server.child(API_SERVER)
        assert "Adding 1 replica" in tune("scale", "r", "data=2").stderr
        assert engines()[0] == first and "2/2" in tune("ps").stdout
        eventually(lambda: min(running_by_replica(server.url)) > 0)

        psutil.Process(first).kill()
        assert httpx.get(f"{server.url}/health").status_code == 200
        eventually(lambda: "ready again" in server.output, 60)

        before = engines()
        with ThreadPoolExecutor() as pool:
            update, fewest = pool.submit(tune, "up", "cache.block_size=32"), 2
            while not update.done():
                fewest = min(fewest, metrics(server.url)["tune_engine_up"])
                goes_on()
        assert update.result().returncode == 0 and fewest == 1
        assert not set(engines().values()) & set(before.values()) and server.child(API_SERVER) == api_server

        assert tune("scale", "data=1").returncode == 0
        eventually(lambda: list(engines()) == [0])
        assert (ps()["r"]["restarts"], metrics(server.url)["tune_engine_losses_total"]) == (1, 1)


@pytest.mark.alone
def test_another_model_takes_over_in_turns_and_one_that_does_not_start_is_undone(tiny):
    shutil.copytree(tiny, "copy")
    shutil.copytree(tiny, "broken")
    Path("broken/model.safetensors").write_bytes(b"nonsense")
    with up(tiny, *SMALL, "parallel.data=2") as server, checked_load(server.url, clients=3):
        result = tune("up", "model.name=./broken")
        assert result.returncode == 2 and "The old recipe keeps serving" in result.stderr
        assert (ps()["r"]["state"], ps()["r"]["ready_replicas"], ps()["r"]["model"]) == ("ready", 2, tiny)
        assert tune("up", "model.name=./copy").returncode == 0
        assert (ps()["r"]["state"], len(ps()["r"]["processes"]), ps()["r"]["model"]) == ("ready", 3, "./copy")


@pytest.mark.alone
def test_a_dead_or_stuck_rank_takes_its_replica_down_and_no_request_is_lost(tiny, temporary):
    with up(tiny, *SMALL, "parallel.tensor=2", "lifecycle.freeze_timeout=3s") as server:
        with checked_load(server.url, clients=3) as goes_on:
            for number, cause in ((signal.SIGKILL, "was killed by signal 9"), (signal.SIGSTOP, "was frozen")):
                replica = [server.child(ENGINE), *server.children(WORKER)]
                replica[2].send_signal(number)
                eventually(lambda gone=replica: all(map(is_gone, gone)), 15)
                eventually(lambda cause=cause: f"worker 1 {cause}" in server.output)
                goes_on()
        assert len(list(temporary.glob("tune-*/core-*"))) == 2
        everyone = psutil.Process(server.process.pid).children()
        server.process.kill()
        eventually(lambda: all(map(is_gone, everyone)))
    assert list(temporary.glob("tune-*")) == []


def test_api_servers_share_their_metrics_and_their_queue_and_orders_reach_the_right_replica():
    limits = ["scheduler.max_num_seqs=3", "scheduler.max_queue=2", "slo.p99_e2e=1h"]
    with up(*ENDLESS, *SMALL[1:], "parallel.data=2", "server.api_servers=2", *limits) as server:
        url, servers = server.url, server.children(API_SERVER)

        def through(index, action):
            servers[1 - index].suspend()
            try:
                return action()
            finally:
                servers[1 - index].resume()

        def cached():
            usage = httpx.post(f"{url}/v1/completions", json=long_request(2, prompt=[7] * 200), timeout=60).json()[
                "usage"
            ]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert through(0, lambda: [cached() for _ in range(4)]) == [0, 192, 192, 192]
        through(1, lambda: httpx.post(f"{url}/reset_prefix_cache").raise_for_status())
        assert through(1, cached) == 0
        for index in range(2):
            seen = through(index, lambda: metrics(url))
            assert (seen["vllm:generation_tokens_total"], seen["vllm:time_to_first_token_seconds_count"]) == (10, 5)

        with ExitStack() as stack:
            for index in range(2):
                with ExitStack() as paused:
                    servers[1 - index].suspend()
                    paused.callback(servers[1 - index].resume)
                    for _ in range(4):
                        stack.enter_context(send_raw(url, long_request(30_000)))
                    httpx.get(f"{url}/health")  # it has accepted them by now
            eventually(lambda: running_by_replica(url) == [3, 3] and metrics(url)["vllm:num_requests_waiting"] == 2)
            assert httpx.post(f"{url}/v1/completions", json=long_request(1)).status_code == 503
        eventually(lambda: metrics(url)["vllm:kv_cache_usage_perc"] == 0)

        assert "in place" in tune("up", "scheduler.max_num_seqs=1").stdout
        with send_raw(url, long_request(30_000, n=6)):
            eventually(lambda: metrics(url)["vllm:num_requests_waiting"] == 4 and running_by_replica(url) == [1, 1])
        before = metrics(url)["vllm:generation_tokens_total"]
        servers[0].kill()
        eventually(lambda: "ready again" in server.output, 60)
        assert metrics(url)["vllm:generation_tokens_total"] >= before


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
    old, new = (Spec.of(wanted_here(files.load(["a/b", *each.split()]).recipe, None)) for each in (before, after))
    assert compare(old, new, old.recipe.scheduler, 8000).action == action
    assert keeps_replica(old, new, old.recipe.scheduler, 0, is_on_gpu=False) == keeps_the_first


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
