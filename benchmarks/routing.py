"""The real router over simulated replicas: real cores on a virtual clock, each with the step times of a GPU.

The trace is Mooncake's conversation trace, from github.com/kvcache-ai/Mooncake (Qin et al.; Apache 2.0).
"""

import argparse
import json
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from tune.engine.config.schema import EngineConfig
from tune.engine.protocol import EngineInfo, NewRequest, NewTokens
from tune.engine.steps import StepWork
from tune.tuner.simulate.fleet_simulator import SimulatedFleet, SimulatedHardware

TOKENS_PER_HASH_ID = 512  # in the trace
CACHE_TOKENS = 400_000
BLOCK_SIZE = 64
# Assumed costs, for an 8B model on an H100:
STEP_S = 7e-3
TOKEN_S = 25e-6
KEY_S = 5e-8  # for each key that attention reads
PAIR_S = 1e-9  # for each pair of query and key
KV_BYTES_PER_TOKEN = 128 << 10
INFO = EngineInfo(
    backend="none",
    dtype="none",
    vocab_size=1 << 30,
    max_model_len=CACHE_TOKENS,
    num_blocks=CACHE_TOKENS // BLOCK_SIZE,
    block_size=BLOCK_SIZE,
    cache_bytes=CACHE_TOKENS * KV_BYTES_PER_TOKEN,
)


@dataclass(frozen=True)
class Arrival:
    """A request of the trace. Requests share a prefix as far as their hash ids are equal."""

    at_s: float
    hash_ids: list[int]
    input_len: int
    output_len: int

    def prompt(self) -> list[int]:
        tokens = []
        for hash_id in self.hash_ids:
            tokens += [hash_id] * TOKENS_PER_HASH_ID
        return tokens[: self.input_len]


def arrivals_of(trace: Path, copies: int, speed: float) -> list[Arrival]:
    """Returns several copies of a trace, merged. They share no prefix, and are shifted against each other."""
    rows = list(map(json.loads, trace.read_text().splitlines()))
    num_ids = 1 + max(max(row["hash_ids"]) for row in rows)
    rng = random.Random(0)
    found = []
    for copy in range(copies):
        shift_s = rng.uniform(0, 3)  # the trace's clock ticks about every three seconds
        for row in rows:
            at_s = (row["timestamp"] / 1e3 + shift_s) / speed
            hash_ids = [copy * num_ids + each for each in row["hash_ids"]]
            found.append(Arrival(at_s, hash_ids, row["input_length"], max(row["output_length"], 1)))
    return sorted(found, key=lambda each: each.at_s)


def step_s(work: StepWork) -> float:
    return STEP_S + TOKEN_S * work.tokens + KEY_S * work.keys + PAIR_S * work.pairs


def simulate(arrivals: list[Arrival], count: int, follows_prefixes: bool) -> str:
    firsts: dict[str, tuple[float, int]] = {}  # by request: its TTFT and its cached tokens

    def on_tokens(now: float, new: NewTokens) -> None:
        if new.request_id not in firsts:
            firsts[new.request_id] = now - arrivals[int(new.request_id)].at_s, new.num_cached_tokens

    limits = {"max_num_seqs": 256, "max_num_batched_tokens": 4096, "block_size": BLOCK_SIZE, "data": count}
    fleet = SimulatedFleet(EngineConfig.of("none", limits), SimulatedHardware(INFO, lambda _: step_s), on_tokens)
    fleet.router.follows_prefixes = follows_prefixes
    for number, arrival in enumerate(arrivals):
        fleet.run_until(arrival.at_s)
        fleet.send(NewRequest(str(number), arrival.prompt(), arrival.output_len))
    fleet.run_until()

    def excess(figure: str) -> str:
        """Says how far the highest replica lies above the mean."""
        values = [getattr(replica, figure) for replica in fleet.replicas.values()]
        return f"{max(values) / statistics.mean(values) - 1:+.0%}"

    ttfts_s, cached = zip(*firsts.values(), strict=True)
    mean_open = sum(each.open_s for each in fleet.replicas.values()) / count / arrivals[-1].at_s
    return (
        f"cache hits {sum(cached) / sum(each.input_len for each in arrivals):.1%}, "
        f"mean TTFT {statistics.mean(ttfts_s):.2f} s, {mean_open:.1f} open requests a replica; "
        f"the busiest has {excess('open_s')} open requests, {excess('taken')} requests, {excess('tokens')} tokens"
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
