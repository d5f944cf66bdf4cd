"""The real router over simulated replicas: real cores on a virtual clock, each with the step times of a GPU.

The trace is Mooncake's conversation trace, from github.com/kvcache-ai/Mooncake (Qin et al.; Apache 2.0).
"""

import argparse
import heapq
import json
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tune.engine.config import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.frontend.router import Router
from tune.engine.protocol import ChunkResult, EngineInfo, NewRequest, Sampled, Steer, Step, StepWork

IDS_TOKENS, CACHE_TOKENS, BLOCK_SIZE = 512, 400_000, 64
# Assumed, for an 8B model on an H100: seconds for a step, a token, a key that is read, and a pair of query and key.
STEP_S, TOKEN_S, KEY_S, PAIR_S = 7e-3, 25e-6, 5e-8, 1e-9


@dataclass(frozen=True)
class Arrival:
    at_s: float
    pieces: list[int]
    input_len: int
    output_len: int

    def prompt(self) -> list[int]:
        tokens = []
        for piece in self.pieces:
            tokens += [piece] * IDS_TOKENS
        return tokens[: self.input_len]


def arrivals_of(trace: Path, copies: int, speed: float) -> list[Arrival]:
    """Copies share no prefix, and are shifted against each other."""
    rows = list(map(json.loads, trace.read_text().splitlines()))
    ids, shifts = 1 + max(max(row["hash_ids"]) for row in rows), random.Random(0)
    found = []
    for copy in range(copies):
        shift_s = shifts.uniform(0, 3)  # the trace's clock ticks about every three seconds
        for row in rows:
            at_s, pieces = (row["timestamp"] / 1e3 + shift_s) / speed, [copy * ids + each for each in row["hash_ids"]]
            found.append(Arrival(at_s, pieces, row["input_length"], max(row["output_length"], 1)))
    return sorted(found, key=lambda each: each.at_s)


class Replica:
    depth = stages = 1
    info = EngineInfo("none", "none", 1 << 30, CACHE_TOKENS, CACHE_TOKENS // BLOCK_SIZE, BLOCK_SIZE, 0)

    def __init__(self) -> None:
        self.core = Core(EngineConfig.of("none", {"max_num_seqs": 256, "max_num_batched_tokens": 4096}), self)
        self.inbox: list[NewRequest] = []
        self.taken = self.serial = self.tokens = 0
        self.step_s = self.request_s = 0.0
        self.is_stepping = False

    def forward(self, step: Step, overlap: bool) -> None:
        work = StepWork.of(step)
        self.step_s = STEP_S + TOKEN_S * work.tokens + KEY_S * work.keys + PAIR_S * work.pairs
        self.tokens += work.tokens

    def sample(self, step: Step, steers: Mapping[int, Steer]) -> Callable[[], Sampled]:
        return lambda: [ChunkResult([0] * chunk.num_logits) for chunk in step]


def simulate(arrivals: list[Arrival], count: int, follows_prefixes: bool) -> str:
    """As in a deployment, a replica takes requests and reports its load only between steps."""
    replicas, router = {str(slot): Replica() for slot in range(count)}, Router(seed=0)
    router.follows_prefixes, names = follows_prefixes, list(replicas)
    for name in names:
        router.add(name, CACHE_TOKENS)
    step_ends, ttfts_s, cached = list[tuple[float, str]](), dict[str, float](), 0

    def turn(now: float, name: str) -> None:
        nonlocal cached
        replica = replicas[name]
        while replica.inbox:
            replica.core.obey(replica.inbox.pop(0))
            replica.taken += 1
        replica.serial += 1
        router.report(name, replica.core.scheduler.load, replica.serial, replica.taken)
        replica.is_stepping = replica.core.has_work
        for new in replica.core.step():
            waited_s = now + replica.step_s - arrivals[int(new.request_id)].at_s
            if new.request_id not in ttfts_s:
                ttfts_s[new.request_id], cached = waited_s, cached + new.num_cached_tokens
            replica.request_s += waited_s * bool(new.finish_reason)
        if replica.is_stepping:
            heapq.heappush(step_ends, (now + replica.step_s, name))

    for number, arrival in enumerate(arrivals):
        while step_ends and step_ends[0][0] <= arrival.at_s:
            turn(*heapq.heappop(step_ends))
        name = router.choose(names, prompt := arrival.prompt())
        replicas[name].inbox.append(NewRequest(str(number), prompt, arrival.output_len))
        if not replicas[name].is_stepping:
            turn(arrival.at_s, name)
    while step_ends:
        turn(*heapq.heappop(step_ends))

    def excess(figure: str) -> str:
        values = [getattr(replica, figure) for replica in replicas.values()]
        return f"{max(values) / statistics.mean(values) - 1:+.0%}"

    mean_open = sum(each.request_s for each in replicas.values()) / count / arrivals[-1].at_s
    return (
        f"cache hits {cached / sum(each.input_len for each in arrivals):.1%}, "
        f"mean TTFT {statistics.mean(ttfts_s.values()):.2f} s, {mean_open:.1f} open requests a replica; "
        f"the busiest has {excess('request_s')} open requests, {excess('taken')} requests, {excess('tokens')} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSONL in Mooncake's format")
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--copies", type=int, default=8, help="of the trace, side by side")
    parser.add_argument("--speed", type=float, default=3)
    given = parser.parse_args()
    arrivals = arrivals_of(given.trace, given.copies, given.speed)
    print(f"{len(arrivals):,} requests in {arrivals[-1].at_s:.0f} s, on {given.replicas} replicas")
    for name, follows_prefixes in (("least loaded", False), ("by prefix", True)):
        print(f"{name}: {simulate(arrivals, given.replicas, follows_prefixes)}", flush=True)


if __name__ == "__main__":
    main()
