"""Mixed traffic on a real deployment, with disconnects, bad requests, bursts at ten times its capacity, and kills.

It runs in rounds of about a minute, and looks at the processes after each. The engine is killed or frozen in each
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

import httpx
import psutil
from harness import SMOLLM2, machine, note

TUNE = [sys.executable, "-m", "tune.cli"]
SETTINGS = ["name=soak", "server.port=0", "cache.memory=48MiB", "model.max_model_len=1024", "logs.max_size=100KiB"]
SETTINGS += ["scheduler.max_num_seqs=16", "scheduler.max_queue=32", "lifecycle.freeze_timeout=5s"]
STEADY_S, STEADY_LOAD, BURST_S, BURST_LOAD, KILL_AFTER_S = 42, 0.5, 4, 10, 12
DISCONNECTS, BAD_REQUESTS = 0.1, 0.1
LEVEL = 1.03  # the most that memory may grow between two stretches of rounds

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}, "ok": {"type": "boolean"}}, "required": ["ok"]}
BAD = [
    b'{"prompt": ',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "max_tokens": 100000}',
    b'{"prompt": "a", "logprobs": 1000000}',
    b'{"prompt": "a", "structured_outputs": {"regex": "(a"}}',
    b'{"prompt": "a", "no_such_field": 1}',
]
Request = tuple[str, dict]


def good_requests() -> list[Request]:
    draw, requests = random.Random(0), []
    for seed in range(40):
        body = {"seed": seed, "temperature": 0.8, "max_tokens": draw.randint(4, 32), "stream": seed % 3 > 0}
        question = [{"role": "user", "content": f"Say something about the number {seed}."}]
        requests.append(
            [
                (COMPLETIONS, body | {"prompt": f"Fact {seed}:", "stop": ["."]}),
                (COMPLETIONS, body | {"prompt": draw.choices(range(1000, 9000), k=draw.randint(50, 250))}),
                (COMPLETIONS, body | {"prompt": "Once upon a time", "n": 2, "logprobs": 2, "frequency_penalty": 0.5}),
                (CHAT, body | {"messages": question}),
                (CHAT, body | {"messages": question, "structured_outputs": {"json": SCHEMA}}),
            ][seed % 5]
        )
    return requests


class Refused(Exception):
    pass


async def ask(client: httpx.AsyncClient, request: Request) -> list[str]:
    """Returns the choices' texts. A new salt changes no token, and keeps the cache turning over."""
    route, body = request
    response = await client.post(route, json=body | {"cache_salt": secrets.token_hex(random.choice((1, 8)))})
    if response.status_code == 503 and "retry-after" in response.headers and response.json()["error"]["message"]:
        raise Refused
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
    def __init__(self, url: str) -> None:
        self.outcomes, self.capacity_qps = Counter[str](), 0.0
        self._url, self._requests, self._expected, self._draw = url, good_requests(), [], random.Random(1)

    def client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=16)
        return httpx.AsyncClient(base_url=self._url, timeout=120, limits=limits, trust_env=False)

    async def prepare(self) -> None:
        """Learns each request's answer alone, and the rate at which the mix is served when it never runs out."""
        async with self.client() as client:
            self._expected = [await ask(client, request) for request in self._requests]
            start = time.monotonic()
            await asyncio.gather(*(ask(client, request) for request in self._requests))
            self.capacity_qps = len(self._requests) / (time.monotonic() - start)

    async def round(self, engine: psutil.Process, number: signal.Signals | None) -> float:
        """Returns the share of blocks in use once all requests have ended."""
        async with self.client() as client:
            if number:
                asyncio.get_running_loop().call_later(KILL_AFTER_S, engine.send_signal, number)
            async with asyncio.TaskGroup() as group:
                for seconds, load in ((STEADY_S, STEADY_LOAD), (BURST_S, BURST_LOAD)):
                    due, end = time.monotonic(), time.monotonic() + seconds
                    while (due := due + self._draw.expovariate(load * self.capacity_qps)) < end:
                        await asyncio.sleep(due - time.monotonic())
                        group.create_task(self._visit(client))
            await asyncio.sleep(1)
            metrics = (await client.get("/metrics")).text.splitlines()
        return float(next(line for line in metrics if line.startswith("vllm:kv_cache_usage_perc")).split()[-1])

    async def _visit(self, client: httpx.AsyncClient) -> None:
        kind, index = self._draw.random(), self._draw.randrange(len(self._requests))
        try:
            if kind < BAD_REQUESTS:
                response = await client.post(COMPLETIONS, content=BAD[index % len(BAD)])
                is_clear = response.status_code in (400, 503) and response.json()["error"]["message"]
                outcome = "bad request refused" if is_clear else f"WRONG: a bad request got {response.status_code}"
            else:
                leaves = kind < BAD_REQUESTS + DISCONNECTS
                async with asyncio.timeout(self._draw.uniform(0.02, 0.5) if leaves else None):
                    texts = await ask(client, self._requests[index])
                outcome = "right answer" if texts == self._expected[index] else f"WRONG: the text of request {index}"
        except Refused:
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


async def run(minutes: float) -> bool:
    soak, looks, blocks, kills = Soak(deployment()["url"]), [], [], 0
    await soak.prepare()
    start = time.monotonic()
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        number = (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP)[kills % 3] if progress < 0.5 else None
        kills += number is not None
        blocks.append(await soak.round(processes()["engine"], number))
        looks.append({role: (p.pid, p.memory_info().rss / 2**20, p.num_fds()) for role, p in processes().items()})
        note(
            f"{progress:4.0%} "
            + ", ".join(f"{role} {mib:.1f} MiB {fds} fds" for role, (_, mib, fds) in looks[-1].items())
        )

    print(f"{machine()}; capacity {soak.capacity_qps:.1f} requests/s; {len(looks)} rounds in {minutes:g} minutes")
    print(f"{kills} engines killed or frozen, {(restarts := deployment()['restarts'])} restarts")
    print(", ".join(f"{outcome}: {count:,}" for outcome, count in soak.outcomes.most_common()))
    print(f"Blocks in use after a round: at most {max(blocks):.1%}")
    holds = restarts == kills and not any(blocks) and not any(each.startswith("WRONG") for each in soak.outcomes)
    for role, (last_pid, _, _) in looks[-1].items():
        own = [look[role] for look in looks if look[role][0] == last_pid][1:]  # its first round fills the caches
        third = max(1, len(own) // 3)
        (before_mib, before_fds), (mib, fds) = (
            [statistics.median(look[column] for look in part) for column in (1, 2)]
            for part in (own[:third], own[-third:])
        )
        print(f"{role}, {len(own)} rounds: {before_mib:.1f} to {mib:.1f} MiB, {before_fds:g} to {fds:g} descriptors")
        holds &= mib <= LEVEL * before_mib and fds <= before_fds
    return holds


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
    sys.exit(not holds)


if __name__ == "__main__":
    main()
