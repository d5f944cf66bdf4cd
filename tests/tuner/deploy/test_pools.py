"""Prefill and decode pools, with real processes."""

import asyncio
import itertools
import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from support.clients import long_request, send_raw, steady_load
from support.commands import ENDLESS, eventually, is_gone, metrics, ps, samples, tune, up
from support.drafts import settings
from support.mixed import PARAMS, PROMPTS, results
from support.models import random_prompt
from support.stores import real_redis
from tune.engine import LLM, AsyncLLM, ConfigError, SamplingParams
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer.store import open_store
from tune.tuner.deploy.plan.changes import compare
from tune.tuner.deploy.plan.revision import Revision, capture_desired_state
from tune.tuner.recipe import files

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")
SPLIT = ["name=p", "device.threads=1", "disaggregation={prefill: 1, decode: 1, min_prompt_tokens: 20}"]


def by_label(url, name, label):
    return {each.labels[label]: each.value for each in samples(url) if each.name == name}


def failures(url):
    return by_label(url, "tune_kv_transfer_failures_total", "cause")


def cached_tokens(url, prompt):
    answer = httpx.post(f"{url}/v1/completions", json=long_request(2, prompt=prompt)).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def process(role, pool=None):
    (pid,) = (each["pid"] for each in ps()["p"]["processes"] if (each["role"], each["pool"]) == (role, pool))
    return psutil.Process(pid)


def nothing_is_left(url, /, **store):
    knobs = {"offload": "shared_storage" if "path" in store else "store", "kv_store": store}
    eventually(lambda: not any(metrics(url)[f"tune_replica_kv_{name}"] for name in ("blocks_used", "transfers")))
    eventually(lambda: open_store(EngineConfig.of("a/b", knobs)).usage().leases == 0, 10)


class FreshBodies:
    """Prompts that no cache has seen, whose answers are known: each has a salt of its own."""

    def __init__(self):
        self.salts = itertools.count()

    def __len__(self):
        return 6

    def __getitem__(self, n):
        body = {"prompt": random_prompt(40 + 25 * n, n), "max_tokens": 8 * n + 1, "ignore_eos": True, "seed": n}
        return body | {"stream": n % 2 > 0, "cache_salt": str(next(self.salts))}


@contextmanager
def long_prompts(url, tiny):
    """No request may fail, or differ from a single engine's answer."""
    bodies = FreshBodies()
    llm = LLM(tiny, cache_memory="16MiB")
    each = [SamplingParams(max_tokens=8 * n + 1, ignore_eos=True, seed=n) for n in range(len(bodies))]
    outputs = llm.generate([bodies[n]["prompt"] for n in range(len(bodies))], each, use_tqdm=False)
    with steady_load(url, bodies, 3) as outcomes:

        def flows():
            """Waits until KV is carried over again."""
            count = len(outcomes)
            loaded = metrics(url)["tune_kv_loaded_tokens_total"]
            eventually(lambda: len(outcomes) > count + 6 and metrics(url)["tune_kv_loaded_tokens_total"] > loaded, 90)

        flows()
        yield flows
        flows()
    assert [(n, texts) for n, texts in outcomes if texts != [outputs[n].outputs[0].text]] == []


async def answers_of(engine):
    async def last(prompt, params):
        return [each async for each in engine.generate(prompt, params)][-1]

    return [(each.outputs, each.prompt_logprobs) for each in await asyncio.gather(*map(last, PROMPTS, PARAMS))]


@pytest.mark.slow
@pytest.mark.parametrize(("connector", "method"), [("shared_storage", "eagle3"), ("store", "draft")])
def test_every_kind_of_request_gets_the_tokens_of_a_single_engine(drafts, connector, method):
    knobs = {"cache_memory": "16MiB", "threads": 1} | settings(drafts, method)
    knobs |= {"disaggregation": {"prefill": 1, "connector": connector, "min_prompt_tokens": 1}}
    with AsyncLLM(drafts / "target", **knobs, kv_store={"path": "kv"} if connector != "store" else {}) as engine:
        assert asyncio.run(answers_of(engine)) == results(LLM(drafts / "target", cache_memory="16MiB"))
        totals = engine._frontend.cores.totals
        assert totals["loaded_tokens"] >= 96 and totals["accepted_tokens"] and not totals["missing"]


@pytest.mark.slow
def test_pools_of_different_tensor_sizes_share_their_entries(tiny):
    split = {"prefill": 1, "prefill_tensor": 3, "min_prompt_tokens": 1}
    with AsyncLLM(tiny, cache_memory="16MiB", threads=1, disaggregation=split) as engine:
        found = asyncio.run(answers_of(engine))
        expected = results(LLM(tiny, cache_memory="16MiB"))
        assert engine._frontend.cores.totals["loaded_tokens"] >= 96 and not engine._frontend.cores.totals["missing"]
    sums = [[choice.cumulative_logprob for choices, _ in each for choice in choices] for each in (found, expected)]
    assert sums[0] == pytest.approx(sums[1], abs=1e-2)


@pytest.mark.slow
def test_decode_computes_only_the_last_block_and_short_or_cached_prompts_go_straight_there(tiny):
    with real_redis() as redis, up(tiny, *SPLIT, "cache.memory=16MiB", f"kv_store.url={redis}") as server:

        def cost(length, seed):
            """Returns the tokens that count as cached, and those that each pool computed."""
            before = by_label(server.url, "tune_replica_prompt_tokens_computed_total", "pool")
            cached = cached_tokens(server.url, random_prompt(length, seed))
            after = by_label(server.url, "tune_replica_prompt_tokens_computed_total", "pool")
            return cached, after["prefill"] - before["prefill"], after["decode"] - before["decode"]

        assert [cost(200, 1), cost(200, 1), cost(19, 2), cost(64, 3)] == [
            (0, 193, 8),
            (192, 0, 8),
            (0, 0, 19),
            (0, 49, 16),
        ]
        assert metrics(server.url)["tune_kv_loaded_tokens_total"] == 192 + 48
        rows = [line.split() for line in tune("ps").stdout.splitlines()]
        assert ["p", "prefill", "1/1", "-", "0", "0", "0", "0", "240", "0"] in rows
        for seed in range(30):  # clients that leave at any stage
            with send_raw(server.url, long_request(50, prompt=random_prompt(190, seed + 10))):
                threading.Event().wait(0.0007 * seed)
        assert "1 to prefill, 1 to decode" in server.output and "hunter2" not in server.output + tune("plan").stdout
        nothing_is_left(server.url, url=redis)


@pytest.mark.slow
@pytest.mark.alone
def test_under_load_a_dead_or_frozen_store_and_a_dead_engine_of_either_pool_lose_nothing(tiny, temporary):
    with up(tiny, *SPLIT, "cache.memory=16MiB", "kv_store={timeout: 1s, lease: 3s}") as server:
        url = server.url
        (socket_file,) = temporary.glob("tune-*/store-*")
        with long_prompts(url, tiny) as flows:
            store = process("KV store")
            store.suspend()
            eventually(lambda: failures(url)["late"] > 20)
            store.resume()
            assert 1 <= server.output.count("kv_store.timeout") + server.output.count("does not answer") <= 2
            flows()
            store.kill()
            eventually(lambda: "The KV store is ready again" in server.output, 60)
            flows()
            prefill = process("engine", "prefill")
            prefill.suspend()
            missing = failures(url)["missing"]
            eventually(
                lambda: metrics(url)["vllm:num_requests_waiting"] + metrics(url)["vllm:num_requests_running"] == 3
            )
            prefill.kill()
            eventually(lambda: failures(url)["missing"] > missing and "blocks were in the store" in server.output)
            flows()
            process("engine", "decode").kill()
            eventually(lambda: "decode engine 0 is ready again" in server.output, 60)
        nothing_is_left(url, url=f"tune://{socket_file}")

        decode = process("engine", "decode")
        assert tune("scale", "p", "prefill=2").returncode == 0 and process("engine", "decode") == decode
        assert by_label(url, "tune_pool_replicas", "pool") == {"decode": 1, "prefill": 2}


@pytest.mark.slow
def test_the_embedded_store_and_a_pools_size_outlast_a_restart(tiny):
    with up(tiny, *SPLIT[:2], "cache={memory: 16MiB, offload: store}", "parallel.data=2") as server:
        store = process("KV store")
        assert cached_tokens(server.url, [7] * 100) == 0
        assert tune("up", "--recreate", "parallel.data={max: 3}").returncode == 0
        assert cached_tokens(server.url, [7] * 100) == 96 and ps()["p"]["ready_replicas"] == 2
        assert tune("up", "parallel.data=1", "cache.offload=none").returncode == 0
        eventually(lambda: is_gone(store))


@pytest.fixture(scope="module")
def folder_server(tiny, tmp_path_factory):
    """A server whose pools share the folder `disk`. Where mounts are allowed, that is a small file system."""
    root = tmp_path_factory.mktemp("pools")
    disk = root / "disk"
    disk.mkdir()
    trial = subprocess.run(["unshare", "-m", "mount", "-t", "tmpfs", "none", disk], capture_output=True)
    is_mounted = trial.returncode == 0
    prefix = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', disk]
    store = ["disaggregation.connector=shared_storage", f"kv_store={{path: '{disk}', max_size: 2MiB, lease: 3s}}"]
    home = {"TUNE_HOME": str(root / "home")}
    with up(tiny, *SPLIT, "cache.memory=16MiB", *store, env=home, prefix=prefix if is_mounted else ()) as server:
        server.disk = Path(f"/proc/{server.process.pid}/root{disk}")
        server.disk_is_small = is_mounted
        yield server


@pytest.mark.slow
def test_under_load_entries_that_vanish_or_rot_and_a_full_store_lose_nothing(tiny, folder_server):
    url = folder_server.url
    with long_prompts(url, tiny) as flows:
        for cause, damage in (
            ("missing", Path.unlink),
            ("corrupt", lambda file: os.truncate(file, 100)),
            ("corrupt", lambda file: file.write_bytes(file.read_bytes()[:-4] + b"rot!")),
        ):
            before = failures(url)[cause]
            while failures(url)[cause] == before:
                for file in folder_server.disk.glob("kv-v1/entries/*/" + "?" * 64):
                    with suppress(FileNotFoundError):
                        damage(file)
            flows()
    nothing_is_left(url, path=str(folder_server.disk))
    assert "truncated or corrupt" in folder_server.output


@pytest.mark.slow
def test_under_load_a_full_disk_loses_nothing(tiny, folder_server):
    if not folder_server.disk_is_small:
        pytest.skip("needs a mount namespace")
    url = folder_server.url
    disk = folder_server.disk
    before = failures(url)["refused"]
    with long_prompts(url, tiny):
        with open("/dev/zero", "rb") as zeros, open(disk / "other", "wb", buffering=0) as other:
            while failures(url)["refused"] < before + 10:
                with pytest.raises(OSError, match="No space"):
                    shutil.copyfileobj(zeros, other)
        os.remove(disk / "other")
    nothing_is_left(url, path=str(disk))
    assert "No space left" in folder_server.output and not list(disk.rglob("*.part"))


@pytest.mark.slow
@pytest.mark.alone
def test_when_long_prompts_give_way_to_long_answers_a_replica_changes_pools():
    ranges = ["parallel.data=3", "disaggregation={prefill: {max: 2}, decode: {max: 2}}", "scheduler.max_num_seqs=4"]
    pace = "autoscaling={up_after: 1s, down_after: 1h, waiting_tokens: 2000}"
    with up(*ENDLESS, *SPLIT[:2], *ranges, pace, "kv_store.max_size=64MiB") as server:

        def sizes():
            return by_label(server.url, "tune_pool_replicas", "pool")

        class Prompts(FreshBodies):
            def __getitem__(self, n):
                return long_request(1, prompt=[7] * 3000, cache_salt=str(next(self.salts)))

        with steady_load(server.url, Prompts(), 3) as first:
            eventually(lambda: sizes() == {"prefill": 2, "decode": 1}, 90)
        with steady_load(server.url, [long_request(300)], 5) as second:
            eventually(lambda: sizes() == {"prefill": 1, "decode": 2}, 90)
            threading.Event().wait(4)
        assert not [texts for _, texts in first + second if isinstance(texts, Exception)]
        assert [line.partition("Scaling the ")[2] for line in server.output.splitlines() if "Scaling" in line] == [
            "prefill pool from 1 to 2",
            "prefill pool from 2 to 1",
            "decode pool from 1 to 2",
        ]


@pytest.mark.parametrize(
    ("before", "after", "action"),
    [
        ("disaggregation.prefill=1", "disaggregation.prefill=2", "roll"),
        ("disaggregation.prefill=1", "disaggregation={prefill: 1, min_prompt_tokens: 9}|autoscaling.usage=0.5", "live"),
        ("disaggregation.prefill=1", "disaggregation.prefill=1|kv_store.timeout=1s", "replace"),
        ("disaggregation.prefill=0", "disaggregation.prefill=1", "replace"),
        ("parallel.data=1", "parallel.data={max: 3}", "roll"),
        ("parallel.data={max: 3}", "parallel.data={max: 3}|cache.block_size=32", "roll"),
    ],
)
def test_what_a_change_of_the_pools_takes(before, after, action):
    recipes = (files.load(["a/b", "device.threads=1", *each.split("|")]).recipe for each in (before, after))
    old, new = (Revision.of(capture_desired_state(each, None)) for each in recipes)
    assert compare(old, new, old.recipe.scheduler, 8000).action == action


def test_a_plan_shows_the_pools_and_the_store(tiny):
    given = [tiny, "cache.memory=16MiB", "disaggregation={prefill: {max: 2}, decode: 2, prefill_tensor: 2}"]
    plan = json.loads(tune("plan", *given, "--json").stdout)
    assert [tuple(each.values()) for each in plan["pools"]] == [("decode", 2, 2, 1), ("prefill", 1, 2, 2)]
    assert [each["replica"] for each in plan["workers"]] == [0, 1, 2, 2, 3, 3] and "KV store" in plan["processes"]
    assert plan["kv_store"]["token_bytes"] == plan["cache_bytes"] // 6 // plan["cache_tokens"]
    assert "1 to 2 replicas, by load, tensor 2" in " ".join(tune("plan", *given).stdout.split())


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ("disaggregation.decode=2", "prefill is missing"),
        ("disaggregation.prefill=-1", "from 0 to 1024"),
        ("disaggregation.prefill=true", "from 0 to 1024"),
        ("disaggregation.prefill={min: 3, max: 2}", "min is above max"),
        ("parallel.data={most: 2}", "the keys min and max"),
        ("disaggregation={prefill: 1, decode: 1}|parallel.data=3", "have 2 replicas together"),
        ("disaggregation.prefill=1|parallel.data={max: 3}", "must be a number"),
        ("disaggregation={prefill: {max: 2}, prefill_tensor: 2}|parallel.data=3", "cannot share devices"),
        ("disaggregation.prefill=1|cache.prefix_caching=false", "needs cache.prefix_caching"),
        ("disaggregation={prefill: 1, connector: shared_storage}|cache.offload=store", "choose one"),
        ("cache.offload=shared_storage", "needs a folder"),
        ("cache.offload=store|kv_store.path=kv", "path goes with shared_storage"),
        ("kv_store.url=http://:hunter2@host", "expected a url"),
        ("kv_store.url=http://host?password=hunter2", "expected a url"),
        ("cache.offload=redis://hunter2@host", "should be 'none'"),
        ("kv_store.max_size=50%", "expected a size"),
        ("parallel.data={max: 3}|search.space={parallel.data: [1, 2]}", "as a range"),
    ],
)
def test_pools_that_cannot_be_are_refused(overrides, error):
    with pytest.raises(ConfigError, match=error) as refusal:
        files.load(["a/b", *overrides.split("|")])
    assert "hunter2" not in str(refusal.value)
