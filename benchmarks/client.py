"""The load client's own limits, against a server that does no work; and how reading a trace scales.

httpx with one shared pool runs the same load for comparison.
"""

import asyncio
import json
import multiprocessing
import random
import resource
import socket
import tempfile
import time
from pathlib import Path

import httpx
import uvloop
from harness import machine

from tune.tuner.bench.load import Schedule, run_load
from tune.tuner.bench.metrics import percentile_of
from tune.tuner.bench.summary import Summary
from tune.tuner.bench.target import Target
from tune.tuner.recipe.schema import Workload
from tune.tuner.workload.arrivals import arrival_times
from tune.tuner.workload.formats import read_file
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

QPS = 200
DURATION_S = 15
TOKENS = 16  # in each answer
GAPS_S = {"short streams": 0.01, "long streams": 0.35}  # between tokens; the long ones keep over 1,000 open


def serve(listener: socket.socket) -> None:
    """Streams tokens on a fixed schedule. A request's `model` names the gap between them."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = json.loads(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
        writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")
        start = time.perf_counter()
        for index in range(1, TOKENS + 1):
            await asyncio.sleep(start + index * GAPS_S[body["model"]] - time.perf_counter())
            event = {"choices": [{"text": "x", "finish_reason": "length" if index == TOKENS else None}]}
            writer.write(f"data: {json.dumps(event)}\n\n".encode())
        writer.write(b'data: {"usage": {"prompt_tokens": 32, "completion_tokens": %d}}\n\n' % TOKENS)
        writer.close()

    async def run() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()

    uvloop.run(run())


async def with_httpx(target: Target, arrivals: list[float]) -> list[float]:
    """Returns the seconds from when each request was due until it ended."""
    prompts = Prompts(target.vocab_size)
    start = time.perf_counter()

    async def one(offset: float) -> float:
        await asyncio.sleep(start + offset - time.perf_counter())
        await pool.post(target.url, content=target.body(Sample(32, TOKENS), prompts))
        return time.perf_counter() - start - offset

    async with httpx.AsyncClient(limits=httpx.Limits(max_connections=None), timeout=None, trust_env=False) as pool:
        return await asyncio.gather(*map(one, arrivals))


def measure_clients(url: httpx.URL, kind: str) -> None:
    target = Target(url, kind, {}, vocab_size=1000)
    arrivals = arrival_times(QPS, 1, QPS * DURATION_S, 0)
    summary = Summary(run_load(target, Schedule([Sample(32, TOKENS)] * len(arrivals), arrivals, 30)))
    most_open = max(sum(other.sent <= r.sent < other.ended for other in summary.done) for r in summary.done[::20])
    ours_s = summary.latency_s("e2e", 99)
    httpx_s = percentile_of(uvloop.run(with_httpx(target, arrivals)), 99)
    true_s = TOKENS * GAPS_S[kind]
    print(
        f"{kind}: {summary.completed} of {len(arrivals)} completed, {summary.delivered_qps:.1f}/s sent of {QPS}, "
        f"p99 send lag {summary.send_lag_s * 1e3:.1f} ms, {most_open} open at once; p99 E2E beyond the server's own: "
        f"{(ours_s - true_s) * 1e3:.0f} ms, with httpx {(httpx_s - true_s) * 1e3:.0f} ms"
    )


def read_traces() -> None:
    lines = {
        "csv": lambda i: f"2024-01-01 00:00:{i % 60:02}.{i:07},{random.randint(1, 999)},7",
        "jsonl": lambda i: json.dumps({"timestamp": i, "input_length": 900, "output_length": 7, "hash_ids": [0, i]}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for kind, line in lines.items():
            seconds = []
            for count in (50_000, 500_000):
                header = ["TIMESTAMP,ContextTokens,GeneratedTokens"] if kind == "csv" else []
                path = Path(folder, f"trace.{kind}")
                path.write_text("\n".join([*header, *map(line, range(count))]))
                start = time.perf_counter()
                read_file(Workload(dataset=str(path)))
                seconds.append(time.perf_counter() - start)
            print(f"{kind}: 500,000 rows in {seconds[1]:.1f} s, {seconds[1] / seconds[0]:.1f}× the time of 50,000")


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10240), hard))
    print(machine())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        for kind in GAPS_S:
            measure_clients(httpx.URL(f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"), kind)
        server.terminate()
    read_traces()


if __name__ == "__main__":
    main()
