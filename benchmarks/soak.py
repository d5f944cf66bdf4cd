"""Mixed traffic on a real deployment, with disconnects, bad requests, bursts at ten times its capacity, and kills.

It runs in rounds of about a minute, and measures the processes after each. The engine is killed or frozen in each
round of the first half. In the second half one engine stays, so that a leak in it could show.
"""

import argparse
import asyncio
import json
import os
import random
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

import httpx
import psutil
from harness import SMOLLM2, machine, note

TUNE = [sys.executable, "-m", "tune.cli"]
SETTINGS = ["name=soak", "server.port=0", "cache.memory=48MiB", "model.max_model_len=1024", "logs.max_size=100KiB"]
SETTINGS += ["scheduler.max_num_seqs=16", "scheduler.max_queue=32", "lifecycle.freeze_timeout=5s"]
# A round is steady traffic and then a burst. Loads are multiples of the measured capacity.
STEADY_S = 42
STEADY_LOAD = 0.5
BURST_S = 4
BURST_LOAD = 10
KILL_AFTER_S = 12
DISCONNECT_SHARE = 0.1
BAD_REQUEST_SHARE = 0.1
MAX_MEMORY_GROWTH = 1.03  # from the first third of a process's rounds to the last

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}, "ok": {"type": "boolean"}}, "required": ["ok"]}
BAD = [
    b'{"prompt": ',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "max_tokens": 100000}',
    b'{"prompt": "a", "logprobs": 1000000}',
    b'{"prompt": "a", "structured_outputs": {"regex": "(a"}}',
    b'{"prompt": "a", "no_such_field": 1}',
]
Request = tuple[str, dict]  # the route and the body


def good_requests() -> list[Request]:
    rng = random.Random(0)
    requests = []
    for seed in range(40):
        body = {"seed": seed, "temperature": 0.8, "max_tokens": rng.randint(4, 32), "stream": seed % 3 > 0}
        question = [{"role": "user", "content": f"Say something about the number {seed}."}]
        requests.append(
            [
                (COMPLETIONS, body | {"prompt": f"Fact {seed}:", "stop": ["."]}),
                (COMPLETIONS, body | {"prompt": rng.choices(range(1000, 9000), k=rng.randint(50, 250))}),
                (COMPLETIONS, body | {"prompt": "Once upon a time", "n": 2, "logprobs": 2, "frequency_penalty": 0.5}),
                (CHAT, body | {"messages": question}),
                (CHAT, body | {"messages": question, "structured_outputs": {"json": SCHEMA}}),
            ][seed % 5]
        )
    return requests


class Overloaded(Exception):
    """The server answered 503, with a message and Retry-After."""


async def ask(client: httpx.AsyncClient, request: Request) -> list[str]:
    """Returns the choices' texts. A new salt changes no token, and keeps the cache turning over."""
    route, body = request
    response = await client.post(route, json=body | {"cache_salt": secrets.token_hex(random.choice((1, 8)))})
    if response.status_code == 503 and "retry-after" in response.headers and response.json()["error"]["message"]:
        raise Overloaded
    lines = response.raise_for_status().content.split(b"\n")
    texts: dict[int, str] = {}
    for event in [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")] or [response.json()]:
        for choice in event["choices"]:
            said = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            texts[choice["index"]] = texts.get(choice["index"], "") + said
    return [texts[index] for index in sorted(texts)]


def deployment() -> dict:
    return json.loads(subprocess.check_output([*TUNE, "ps", "--json"]))["deployments"][0]


class Soak:
    """The client side of the test. It sends the traffic, and counts how each request ended."""

    def __init__(self, url: str) -> None:
        self.outcomes = Counter[str]()
        self.capacity_qps = 0.0
        self._url = url
        self._requests = good_requests()
        self._expected: list[list[str]] = []  # each request's texts, when it ran alone
        self._rng = random.Random(1)

    def client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=16)
        return httpx.AsyncClient(base_url=self._url, timeout=120, limits=limits, trust_env=False)

    async def prepare(self) -> None:
        """Learns each request's answer alone, and the server's capacity for the mix."""
        async with self.client() as client:
            self._expected = [await ask(client, request) for request in self._requests]
            start = time.monotonic()
            await asyncio.gather(*(ask(client, request) for request in self._requests))
            self.capacity_qps = len(self._requests) / (time.monotonic() - start)

    async def round(self, engine: psutil.Process, kill_signal: signal.Signals | None) -> float:
        """Runs one round, and returns the share of blocks in use once all requests have ended."""
        async with self.client() as client:
            if kill_signal:
                asyncio.get_running_loop().call_later(KILL_AFTER_S, engine.send_signal, kill_signal)
            async with asyncio.TaskGroup() as group:
                for seconds, load in ((STEADY_S, STEADY_LOAD), (BURST_S, BURST_LOAD)):
                    due = time.monotonic()
                    end = due + seconds
                    while due < end:
                        await asyncio.sleep(due - time.monotonic())
                        group.create_task(self._send_one(client))
                        due += self._rng.expovariate(load * self.capacity_qps)
            await asyncio.sleep(1)
            metrics = (await client.get("/metrics")).text.splitlines()
        return float(next(line for line in metrics if line.startswith("vllm:kv_cache_usage_perc")).split()[-1])

    async def _send_one(self, client: httpx.AsyncClient) -> None:
        kind = self._rng.random()
        index = self._rng.randrange(len(self._requests))
        try:
            if kind < BAD_REQUEST_SHARE:
                response = await client.post(COMPLETIONS, content=BAD[index % len(BAD)])
                is_clear = response.status_code in (400, 503) and response.json()["error"]["message"]
                outcome = "bad request refused" if is_clear else f"WRONG: a bad request got {response.status_code}"
            else:
                leaves = kind < BAD_REQUEST_SHARE + DISCONNECT_SHARE
                async with asyncio.timeout(self._rng.uniform(0.02, 0.5) if leaves else None):
                    texts = await ask(client, self._requests[index])
                outcome = "right answer" if texts == self._expected[index] else f"WRONG: the text of request {index}"
        except Overloaded:
            outcome = "503 with Retry-After"
        except TimeoutError:
            outcome = "left early"
        except Exception as error:
            outcome = f"WRONG: {error!r:.200}"
        self.outcomes[outcome] += 1


def processes() -> dict[str, psutil.Process]:
    found = deployment()
    pids = {"supervisor": found["pid"]} | {each["role"]: each["pid"] for each in found["processes"]}
    return {role: psutil.Process(pid) for role, pid in pids.items()}


@dataclass(frozen=True)
class Usage:
    """What a process holds after a round."""

    pid: int
    rss_mib: float
    descriptors: int


def usages() -> dict[str, Usage]:
    return {role: Usage(each.pid, each.memory_info().rss / 2**20, each.num_fds()) for role, each in processes().items()}


def is_free_of_leaks(role: str, history: list[Usage]) -> bool:
    """Compares the first and the last third of the rounds that the role's last process saw, and prints both."""
    own = [usage for usage in history if usage.pid == history[-1].pid][1:]  # its first round fills the caches
    third = max(1, len(own) // 3)
    parts = (own[:third], own[-third:])
    before_mib, after_mib = (statistics.median(usage.rss_mib for usage in part) for part in parts)
    before_fds, after_fds = (statistics.median(usage.descriptors for usage in part) for part in parts)
    memory = f"{before_mib:.1f} to {after_mib:.1f} MiB"
    print(f"{role}, {len(own)} rounds: {memory}, {before_fds:g} to {after_fds:g} descriptors")
    return after_mib <= MAX_MEMORY_GROWTH * before_mib and after_fds <= before_fds


async def run(minutes: float) -> bool:
    """Returns whether every answer was right, every kill led to one restart, and nothing leaked."""
    soak = Soak(deployment()["url"])
    await soak.prepare()
    rounds: list[dict[str, Usage]] = []
    cache_usages = []
    kills = 0
    start = time.monotonic()
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        kill_signal = None
        if progress < 0.5:
            kill_signal = (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP)[kills % 3]
            kills += 1
        cache_usages.append(await soak.round(processes()["engine"], kill_signal))
        rounds.append(usages())
        held = (f"{role} {usage.rss_mib:.1f} MiB {usage.descriptors} fds" for role, usage in rounds[-1].items())
        note(f"{progress:4.0%} {', '.join(held)}")

    restarts = deployment()["restarts"]
    print(f"{machine()}; capacity {soak.capacity_qps:.1f} requests/s; {len(rounds)} rounds in {minutes:g} minutes")
    print(f"{kills} engines killed or frozen, {restarts} restarts")
    print(", ".join(f"{outcome}: {count:,}" for outcome, count in soak.outcomes.most_common()))
    print(f"Blocks in use after a round: at most {max(cache_usages):.1%}")
    leak_free = [is_free_of_leaks(role, [each[role] for each in rounds]) for role in rounds[-1]]
    any_wrong = any(outcome.startswith("WRONG") for outcome in soak.outcomes)
    return restarts == kills and not any(cache_usages) and not any_wrong and all(leak_free)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--minutes", type=float, default=15, help="at least 3")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_HOME"] = folder
        os.environ.pop("TUNE_API_KEY", None)
        subprocess.run([*TUNE, "up", options.model, *SETTINGS, "-d"], check=True, stdout=sys.stderr)
        try:
            holds = asyncio.run(run(max(options.minutes, 3)))
        finally:
            subprocess.run([*TUNE, "down", "--now"])
    print("Everything held." if holds else "IT DID NOT HOLD.")
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
