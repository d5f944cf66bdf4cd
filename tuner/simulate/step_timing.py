"""Calibrates a running engine: takes it through steps of many sizes and context lengths, and times them."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date

from tune.engine.config.schema import SchedulerConfig
from tune.engine.errors import EngineError
from tune.engine.steps import TimedStep
from tune.kernels import host
from tune.tuner.bench.load import Schedule
from tune.tuner.bench.target import COMPLETIONS
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.cost_model import CostModel
from tune.tuner.trial.server_under_test import ServerUnderTest
from tune.tuner.workload.sample import Sample

_NUM_LONE_REQUESTS = 3
_MAX_ROUNDS = 8  # after so many, a fast engine has shown enough
# Bounds on the longest prompt, which otherwise takes about a tenth of the time.
_MIN_LONGEST_PROMPT = 64
_MAX_LONGEST_PROMPT = 4096


@dataclass(frozen=True)
class _LoadPattern:
    """Requests that are sent all at once, and the scheduler limits under which they make steps of a certain shape."""

    samples: list[Sample]
    max_num_batched_tokens: int
    max_num_seqs: int


def calibrate(
    server: ServerUnderTest, widest_limits: SchedulerConfig, duration_s: float
) -> tuple[Calibration, list[TimedStep]]:
    """Returns a calibration, and the steps that it was fitted to. It leaves the scheduler's limits changed.

    The load patterns take turns, so that a slow moment of the machine falls on all. One that is cut short still counts.
    """
    end = time.monotonic() + duration_s
    engine = server.engine
    assert engine
    completions_url = server.target.url.copy_with(path=COMPLETIONS)
    server = replace(server, target=replace(server.target, url=completions_url, vocab_size=engine.info.vocab_size))
    available_bytes = host.available_memory_bytes()
    engine.set_limits(widest_limits)

    request_s, steps = _time_lone_requests(server, engine.info.max_model_len, timeout_s=duration_s / 6)
    prefill = next((step for step in steps if step.work.admitted), None)
    if prefill is None:
        raise EngineError(
            f"the engine finished no step in the {duration_s:.0f} s that its calibration had; raise --budget"
        )
    affordable_tokens = duration_s / 10 * prefill.work.tokens / prefill.seconds
    longest_prompt = round(min(max(affordable_tokens, _MIN_LONGEST_PROMPT), _MAX_LONGEST_PROMPT))
    longest_prompt = min(longest_prompt, engine.info.max_model_len - 32)  # with room for its answer

    for pattern in _load_patterns(longest_prompt, widest_limits.max_num_seqs):
        timeout_s = min(end - time.monotonic(), duration_s / 5)
        if timeout_s <= 0:
            break
        engine.set_limits(
            SchedulerConfig(
                max_num_seqs=min(pattern.max_num_seqs, widest_limits.max_num_seqs),
                max_num_batched_tokens=min(pattern.max_num_batched_tokens, widest_limits.max_num_batched_tokens),
            )
        )
        server.run(Schedule(samples=pattern.samples, arrivals=[0.0] * len(pattern.samples), drain_s=timeout_s))
        steps += server.take_timings()
    server.check()
    calibration = Calibration(
        info=engine.info,
        available_bytes=available_bytes,
        request_s=request_s,
        cost=CostModel.fit(steps),
        date=date.today().isoformat(),
    )
    return calibration, steps


def _time_lone_requests(server: ServerUnderTest, context_len: int, timeout_s: float) -> tuple[float, list[TimedStep]]:
    """Returns what a lone request takes beyond its steps, and the steps of a few such requests."""
    sample = Sample(input_len=min(32, context_len // 2), output_len=min(6, context_len // 2))
    overheads_s: list[float] = []
    all_steps: list[TimedStep] = []
    for _ in range(_NUM_LONE_REQUESTS):
        (result,) = server.run(Schedule(samples=[sample], arrivals=[0.0], drain_s=timeout_s))
        steps = server.take_timings()
        all_steps += steps
        if result.error:
            break
        overheads_s.append(result.ended - result.due - sum(step.seconds for step in steps))
    return max(0.0, statistics.median(overheads_s or [0.0])), all_steps


def _load_patterns(longest_prompt: int, max_num_seqs: int) -> Iterator[_LoadPattern]:
    def request(share_of_longest: float, output_len: int) -> Sample:
        return Sample(input_len=max(1, round(longest_prompt * share_of_longest)), output_len=output_len)

    for turn in range(_MAX_ROUNDS):
        # Decodes, in batches that shrink as the answers end.
        samples = [request(0.01, 3 * size) for size in range(1, 9)]
        yield _LoadPattern(samples, max_num_batched_tokens=512, max_num_seqs=8)
        # A long prompt in large chunks, then decodes over it beside the prefill of the next ones.
        samples = [request(share, 24) for share in (0.9, 0.4, 0.1)]
        yield _LoadPattern(samples, max_num_batched_tokens=(128, 512, 256)[turn % 3], max_num_seqs=3)
        # Decodes in large batches.
        batch_size = min(max_num_seqs, max(16, longest_prompt // 16))
        samples = [request(0.005, 2 + 16 * index // batch_size) for index in range(batch_size)]
        yield _LoadPattern(samples, max_num_batched_tokens=512, max_num_seqs=batch_size)
        # Small chunks without logits, which tell a token's cost from the head's.
        for chunk_len in (3, 8, 20, 48):
            samples = [Sample(input_len=min(longest_prompt, 6 * chunk_len), output_len=1)]
            yield _LoadPattern(samples, max_num_batched_tokens=chunk_len, max_num_seqs=1)
        # Short requests that overlap.
        samples = [request(0.02 * size, 6 + 2 * size) for size in (1, 3, 2, 4)]
        yield _LoadPattern(samples, max_num_batched_tokens=64, max_num_seqs=2)
