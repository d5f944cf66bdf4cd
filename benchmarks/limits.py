"""Sends requests at the edges of the API's limits, beside a small stream and a health check.

The model has SmolLM2's tokenizer, a context of 131,072 and next to no weights, so the API server is what is under
load. `scaling` times each case alone, at its limit and at a tenth of it. `soak` picks cases, several at once, with
clients that leave, never read, or never finish their upload. It exits with 1 if a check fails.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from harness import SMOLLM2
from limit_cases import CASES, COMPLETIONS, CONTEXT, Case

from tune.engine.config.model import ModelConfig
from tune.engine.models.loading import hub
from tune.engine.server.limits.admission import MAX_BODY_BYTES
from tune.tuner.deploy.temporary import deploy, on_free_port
from tune.tuner.recipe import files

MIB = 1 << 20
MAX_MEMORY_BYTES = 1 << 30
MAX_HEALTH_S = 0.5
# A case counts as linear if ten times its size takes at most MAX_RATIO × (the time or memory + its noise).
MAX_RATIO = 15
NOISE_S = 0.05
NOISE_BYTES = 16 * MIB
PATIENCE_S = 30  # of a client in the soak
MODEL = {
    "model_type": "mistral",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 32,
    "eos_token_id": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "sliding_window": 32,
}
SMALL = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "logprobs": 1, "stream": True}


@contextlib.contextmanager
def serving() -> Iterator[tuple[str, psutil.Process]]:
    """Yields the URL and the API server's process. No supervisor restarts it, so a crash shows."""
    with tempfile.TemporaryDirectory() as folder:
        for file in hub.locate(ModelConfig(name=SMOLLM2), weights=False).glob("tokenizer*"):
            shutil.copy(file, folder)
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        settings = ["model.load_format=dummy", "device.type=cpu", "device.threads=1", "cache.memory=256MiB"]
        with deploy(on_free_port(files.load([folder, *settings]).recipe), lambda _: None) as deployment:
            children = psutil.Process().children(recursive=True)
            yield deployment.url, next(each for each in children if "tune.engine.server.process" in each.cmdline())


def watch(url: str, stop, results, slowest_s) -> None:
    """Times health checks and small streams. It has a process of its own, so that the load cannot delay it."""
    health_s = []
    small_s = []
    faults = Counter()

    def keep_asking(index: int, times_s: list[float], method: str, path: str, body: dict | None) -> None:
        with httpx.Client(base_url=url, timeout=60, limits=httpx.Limits(max_keepalive_connections=0)) as client:
            while not stop.wait(0.05):
                start = time.perf_counter()
                try:
                    client.request(method, path, json=body).raise_for_status()
                except httpx.HTTPError as error:
                    faults[f"{path}: {error!s:.80}"] += 1
                times_s.append(time.perf_counter() - start)
                slowest_s[index] = max(slowest_s[index], times_s[-1])

    stream = threading.Thread(target=keep_asking, args=(1, small_s, "POST", COMPLETIONS, SMALL))
    stream.start()
    keep_asking(0, health_s, "GET", "/health", None)
    stream.join()
    results.put((sorted(health_s), sorted(small_s), faults))


@contextlib.contextmanager
def watched(url: str, failures: list[str]) -> Iterator[Callable[[], str]]:
    """Yields a function that tells the slowest answers since its last call."""
    slowest_s = multiprocessing.Array("d", 2)  # of the health check, and of the small stream

    def slowest() -> str:
        health_s, small_s = slowest_s[:]
        slowest_s[:] = [0, 0]
        return f"{1e3 * health_s:5.0f} ms {1e3 * small_s:5.0f} ms"

    stop = multiprocessing.Event()
    results = multiprocessing.Queue()
    watcher = multiprocessing.Process(target=watch, args=(url, stop, results, slowest_s))
    watcher.start()
    try:
        yield slowest
    finally:
        stop.set()
        health_s, small_s, faults = results.get()
        watcher.join()
    for name, times_s in (("/health", health_s), ("the small stream", small_s)):
        median_ms, p99_ms = (1e3 * times_s[int(share * len(times_s))] for share in (0.5, 0.99))
        print(
            f"{name}: {len(times_s)} times, median {median_ms:.0f} ms, p99 {p99_ms:.0f}, worst {1e3 * times_s[-1]:.0f}"
        )
    failures += [f"{count} times {fault}" for fault, count in faults.items()]
    if health_s[-1] > MAX_HEALTH_S:
        failures.append("/health was slow")


def memory_bytes(server: psutil.Process, name: str) -> int:
    lines = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name))


def encoded(case: Case, scale: float) -> bytes:
    return json.dumps(case.body(scale), separators=(",", ":"), ensure_ascii=False).encode()


def send(url: str, path: str, body: bytes, patience_s: float) -> str:
    """Returns how it ended. The answer is read and dropped."""
    deadline = time.monotonic() + patience_s
    request = httpx.stream("POST", url + path, content=body, timeout=patience_s, verify=False)
    with contextlib.suppress(httpx.TimeoutException), request as response:
        if response.status_code != 200:
            return "503" if response.status_code == 503 else f"HTTP {response.status_code}: {response.read()!r:.300}"
        if all(time.monotonic() < deadline for _ in response.iter_raw()):
            return "200"
    return "left"


def send_and_stall(url: str, path: str, body: bytes, declared_bytes: int, stall_s: float) -> str:
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nContent-Length: {declared_bytes}\r\n\r\n".encode())
        connection.sendall(body)
        time.sleep(stall_s)
    return "stalled"


def measure(url: str, server: psutil.Process, case: Case, scale: float, failures: list[str]) -> tuple[float, int]:
    """Returns the seconds that a request took, and the memory that it added at its peak."""
    body = encoded(case, scale)
    before_bytes = memory_bytes(server, "VmRSS")
    peak_bytes = before_bytes
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(lambda: (send(url, case.path, body, 600), time.perf_counter()))
        while not sent.done():
            peak_bytes = max(peak_bytes, memory_bytes(server, "VmRSS"))
            time.sleep(0.005)
    outcome, end = sent.result()
    if outcome != "200":
        failures.append(outcome)
    return end - start, peak_bytes - before_bytes


def scaling(
    url: str, server: psutil.Process, names: list[str], slowest: Callable[[], str], failures: list[str]
) -> None:
    print(f"{'limit':30} {'a tenth':>18} {'whole':>18} {'time':>6} {'/health':>8} {'small':>8}")
    for name in names:
        case = CASES[name]
        measure(url, server, case, case.timed_scale / 100, failures)  # to warm up
        small_s, small_bytes = measure(url, server, case, case.timed_scale / 10, failures)
        large_s, large_bytes = measure(url, server, case, case.timed_scale, failures)
        print(
            f"{name:30} {small_s:7.2f} s {small_bytes / MIB:4.0f} MiB {large_s:7.2f} s {large_bytes / MIB:4.0f} MiB "
            f"{large_s / small_s:5.1f}× {slowest()}",
            flush=True,
        )
        if large_s > MAX_RATIO * (small_s + NOISE_S) or large_bytes > MAX_RATIO * (small_bytes + NOISE_BYTES):
            failures.append(f"{name} is not linear")


def soak(
    url: str, names: list[str], duration_s: float, seed: int, slowest: Callable[[], str], failures: list[str]
) -> None:
    rng = random.Random(seed)
    end = time.monotonic() + duration_s
    outcomes = Counter()
    bodies = {name: encoded(CASES[name], 1) for name in names}
    upload = b" " * (MAX_BODY_BYTES - 1)
    order: list[str] = []
    while time.monotonic() < end - 1:
        patience_s = min(PATIENCE_S, end - time.monotonic())
        count = rng.choice([1, 4, 8, 16])
        while len(order) < count:
            order += rng.sample(names, len(names))
        picked = [order.pop()] * count if rng.random() < 0.3 else [order.pop() for _ in range(count)]
        with ThreadPoolExecutor(400) as threads:
            sent = []
            for name in picked:
                request = (url, CASES[name].path, bodies[name])
                if rng.random() < 0.2:
                    sent.append(threads.submit(send_and_stall, *request, len(bodies[name]), patience_s / 2))
                else:
                    sent.append(threads.submit(send, *request, patience_s))
            if rng.random() < 0.15:
                unfinished_upload = (url, COMPLETIONS, upload, MAX_BODY_BYTES, patience_s / 6)
                sent += [threads.submit(send_and_stall, *unfinished_upload) for _ in range(300)]
        outcomes.update(each.result() for each in sent)
        print(f"{slowest()}  {len(sent):3} at once: {', '.join(sorted(set(picked))):.150}", flush=True)
    print("requests:", dict(outcomes))
    failures += outcomes.keys() - {"200", "503", "left", "stalled"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["scaling", "soak"])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the cases whose name has this text")
    arguments = parser.parse_args()
    names = [name for name in CASES if arguments.only in name]
    failures = []
    with serving() as (url, server):
        with watched(url, failures) as slowest:
            if arguments.part == "scaling":
                scaling(url, server, names, slowest, failures)
            else:
                soak(url, names, 60 * arguments.minutes, arguments.seed, slowest, failures)
        peak_bytes = memory_bytes(server, "VmHWM")
        print(f"the API server: {peak_bytes / MIB:.0f} MiB at its peak, {memory_bytes(server, 'VmRSS') / MIB:.0f} now")
    if peak_bytes > MAX_MEMORY_BYTES:
        failures.append("the API server took too much memory")
    print("\n".join(f"Failed: {each}" for each in failures) or "No check failed.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
