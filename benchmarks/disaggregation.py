"""What long prompts do to streams in progress, with one engine and with two pools; KV offload across a restart."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import uvloop
from harness import SMOLLM2, machine

from tune.tuner.bench import client
from tune.tuner.bench.target import Target, connect
from tune.tuner.deploy.temporary import TemporaryServer, deploy, on_free_port
from tune.tuner.recipe import files
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

LONG = Sample(2000, 8)
STREAM = Sample(16, 64)
NUM_STREAMS = 8
TOKEN_BUDGETS = (128, 32, 16)  # of a step; with a small one, a single engine protects its streams too


@contextmanager
def serving(model: str, *overrides: str) -> Iterator[tuple[TemporaryServer, Target]]:
    recipe = on_free_port(files.load([model, "cache.memory=1GiB", *overrides]).recipe)
    with deploy(recipe, progress=lambda _: None) as deployment:
        target = connect(deployment.url, recipe)
        uvloop.run(ask(target, Sample(200, 4)))
        yield deployment, target


async def ask(target: Target, sample: Sample, prompt: list[int] | None = None) -> client.Result:
    body = json.loads(target.body(sample, Prompts(target.vocab_size)))
    if prompt:
        body["prompt"] = prompt
    result = client.Result(time.perf_counter())
    await client.send(target, json.dumps(body).encode(), result)
    if result.error or result.output_tokens != sample.output_len:
        raise RuntimeError(f"a request failed: {result}")
    return result


def ttft_s(result: client.Result) -> float:
    return result.chunks[0] - result.due


async def mixed_load(target: Target, prompts: int, every_s: float) -> str:
    """Sends long prompts beside streams, which go on until the last prompt is answered. Returns a line of figures."""
    streams: list[client.Result] = []
    start = time.perf_counter()

    async def long_prompt(number: int) -> client.Result:
        await asyncio.sleep(1 + number * every_s)
        return await ask(target, LONG)

    async def stream() -> None:
        while not longs.done() or time.perf_counter() < start + prompts * every_s:
            streams.append(await ask(target, STREAM))

    longs = asyncio.gather(*map(long_prompt, range(prompts)))
    await asyncio.gather(*(stream() for _ in range(NUM_STREAMS)))
    gaps = [1e3 * (after - before) for each in streams for before, after in itertools.pairwise(each.chunks)]
    return (
        f"ITL p50 {np.median(gaps):.0f} ms, p99 {np.percentile(gaps, 99):.0f} ms, most {max(gaps):.0f} ms; "
        f"long prompts' TTFT {statistics.median(map(ttft_s, await longs)):.1f} s; "
        f"streams {len(streams) * STREAM.output_len / (time.perf_counter() - start):.0f} tokens/s"
    )


def streams_beside_long_prompts(model: str, prompts: int) -> None:
    """A prompt comes every 2.5 times its TTFT on the idle engine, which keeps one of two cores about 80% busy."""
    with serving(model) as (deployment, target):
        assert deployment.engine
        alone_s = ttft_s(uvloop.run(ask(target, LONG)))
        every_s = 2.5 * alone_s
        print(
            f"{NUM_STREAMS} streams, and {prompts} long prompts, one every {every_s:.1f} s; "
            f"alone one takes {alone_s:.1f} s"
        )
        print(f"one engine, defaults: {uvloop.run(mixed_load(target, prompts, every_s))}", flush=True)
        for budget in TOKEN_BUDGETS:
            deployment.engine.set_limits(
                files.load([model, f"scheduler.max_num_batched_tokens={budget}"]).recipe.scheduler
            )
            print(f"one engine, {budget} tokens a step: {uvloop.run(mixed_load(target, prompts, every_s))}", flush=True)
    with serving(model, "disaggregation={prefill: 1, decode: 1}") as (_, target):
        print(f"1 prefill, 1 decode: {uvloop.run(mixed_load(target, prompts, every_s))}", flush=True)


def after_a_restart(model: str, url: str | None) -> None:
    """Sends the same long prompts to two servers in turn. The second loads their KV from the offload tier."""
    prompts = [random.choices(range(1000, 40_000), k=LONG.input_len) for _ in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        tiers = {"shared_storage": f"kv_store.path={folder}"}
        if url:
            tiers["store"] = f"kv_store.url={url}"
        for tier, where in tiers.items():
            runs = []
            for _ in range(2):
                with serving(model, f"cache.offload={tier}", where) as (_, target):
                    runs.append([uvloop.run(ask(target, LONG, prompt)) for prompt in prompts])
            computed, found = (statistics.median(map(ttft_s, run)) for run in runs)
            cached = [min(each.cached_tokens or 0 for each in run) for run in runs]
            print(
                f"{tier}: TTFT {computed:.2f} s, and {found:.3f} s after a restart: {computed / found:.0f}×;",
                f"cached tokens {cached}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--only", choices=["streams", "restart"])
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--url", help="of a Valkey or Redis server, to measure beside the folder")
    given = parser.parse_args()
    print(f"{given.model} on {machine()}")
    if given.only != "restart":
        streams_beside_long_prompts(given.model, given.prompts)
    if given.only != "streams":
        after_a_restart(given.model, given.url)


if __name__ == "__main__":
    main()
