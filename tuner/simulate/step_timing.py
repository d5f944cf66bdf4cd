"""Takes a running engine through steps of many sizes and context lengths, and times them."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date

from tune.engine.config.schema import SchedulerConfig
from tune.engine.errors import EngineError
from tune.engine.protocol import TimedStep
from tune.kernels import host
from tune.tuner.bench.load import Schedule
from tune.tuner.bench.target import COMPLETIONS
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.cost_model import CostModel
from tune.tuner.trial.server import Server
from tune.tuner.workload.sample import Sample

_SINGLES = 3
_MAX_ROUNDS = 8
_MIN_PROMPT, _MAX_PROMPT = 64, 4096


@dataclass(frozen=True)
class _Drill:
    samples: list[Sample]
    budget: int  # of tokens in a step
    at_once: int


def calibrate(server: Server, ceilings: SchedulerConfig, duration_s: float) -> tuple[Calibration, list[TimedStep]]:
    """Drills take turns, so that a slow moment of the machine falls on all. One that is cut short still counts."""
    engine, end = server.engine, time.monotonic() + duration_s
    assert engine
    target = replace(
        server.target, url=server.target.url.copy_with(path=COMPLETIONS), vocab_size=engine.info.vocab_size
    )
    server, available_bytes = replace(server, target=target), host.available_memory_bytes()
    engine.set_limits(ceilings)
    request_s, steps = _singles(server, engine.info.max_model_len, duration_s / 6)
    first = next((step for step in steps if step.work.admitted), None)
    if first is None:
        raise EngineError(
            f"the engine finished no step in the {duration_s:.0f} s that its calibration had; raise --budget"
        )
    # The longest prompt takes about a tenth of the time.
    longest = round(min(max(duration_s / 10 * first.work.tokens / first.seconds, _MIN_PROMPT), _MAX_PROMPT))
    for drill in _drills(min(longest, engine.info.max_model_len - 32), ceilings.max_num_seqs):
        if (left_s := min(end - time.monotonic(), duration_s / 5)) <= 0:
            break
        budget = min(drill.budget, ceilings.max_num_batched_tokens)
        engine.set_limits(
            SchedulerConfig(max_num_seqs=min(drill.at_once, ceilings.max_num_seqs), max_num_batched_tokens=budget)
        )
        server.run(Schedule(drill.samples, [0.0] * len(drill.samples), left_s))
        steps += server.take_timings()
    server.check()
    return Calibration(engine.info, available_bytes, request_s, CostModel.fit(steps), date.today().isoformat()), steps


def _singles(server: Server, context_len: int, timeout_s: float) -> tuple[float, list[TimedStep]]:
    """Returns what lone requests take beyond their steps, and those steps."""
    beyond, steps = [], []
    for _ in range(_SINGLES):
        (result,) = server.run(
            Schedule([Sample(min(32, context_len // 2), min(6, context_len // 2))], [0.0], timeout_s)
        )
        steps += (timed := server.take_timings())
        if result.error:
            break
        beyond.append(result.ended - result.due - sum(step.seconds for step in timed))
    return max(0.0, statistics.median(beyond or [0.0])), steps


def _drills(longest: int, most_seqs: int) -> Iterator[_Drill]:
    def prompt(share: float) -> int:
        return max(1, round(longest * share))

    for turn in range(_MAX_ROUNDS):
        # Decodes, in batches that shrink as the answers end.
        yield _Drill([Sample(prompt(0.01), 3 * size) for size in range(1, 9)], 512, 8)
        # A long prompt in large chunks, then decodes over it beside the prefill of the next ones.
        yield _Drill([Sample(prompt(share), 24) for share in (0.9, 0.4, 0.1)], (128, 512, 256)[turn % 3], 3)
        seqs = min(most_seqs, max(16, longest // 16))
        yield _Drill([Sample(prompt(0.005), 2 + 16 * size // seqs) for size in range(seqs)], 512, seqs)
        # Small chunks without logits, which tell a token's cost from the head's.
        for budget in (3, 8, 20, 48):
            yield _Drill([Sample(min(longest, 6 * budget), 1)], budget, 1)
        # Short requests that overlap.
        yield _Drill([Sample(prompt(0.02 * size), 6 + 2 * size) for size in (1, 3, 2, 4)], 64, 2)
