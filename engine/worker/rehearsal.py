"""Made-up steps that take the real path before any request does. They all use block 0, which nobody holds yet."""

import math
import time
from array import array
from collections.abc import Callable

from tune.engine.config import EngineConfig
from tune.engine.protocol import MAX_LOGPROBS, Chunk, EngineInfo, Sampling, Steer, Step
from tune.engine.worker.assembly import Worker

_TIMED_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_BOUND_BY_ARITHMETIC = 3  # a step that takes so many times as long as one of a single row
_TIMINGS = 3  # of each size, of which the fastest counts

Timed = tuple[list[int], list[float]]  # rows and seconds


def warm_up(worker: Worker) -> None:
    """One token, so that the first request meets no cold code or memory."""
    _run(worker, [Chunk(0, 0, [0], 1, 0, [0], Sampling(temperature=1.0))], {})


def rehearse(worker: Worker, config: EngineConfig) -> None:
    """Reaches the most memory that a step can take, and every kernel that one can need.

    Each request asks for all that the sampler offers. The largest step goes first, so the others reuse its memory.
    """
    info = worker.runner.info
    top = min(MAX_LOGPROBS, info.vocab_size)
    sampling = Sampling(temperature=1.0, logprobs=top, prompt_logprobs=top)
    steer = Steer(b"\xff" * 4 * -(-info.vocab_size // 32), array("i", [0]).tobytes(), array("f", [0, 1, 0]).tobytes())
    most = config.scheduler.max_num_batched_tokens
    for tokens in (most, most, *(1 << power for power in reversed(range(most.bit_length())))):
        step = _decodes(min(tokens, config.max_draws), config, info, sampling)
        draws, spare = sum(chunk.num_logits for chunk in step), tokens - sum(len(chunk.token_ids) for chunk in step)
        for chunk in step:  # prompts take the rest of the budget
            more = min(spare, info.max_model_len - len(chunk.token_ids))
            chunk.token_ids, spare = chunk.token_ids + [0] * more, spare - more
            chunk.new_block_ids = [0] * -(-len(chunk.token_ids) // info.block_size)
        step[0].targets = step[0].token_ids[:64]  # as many as the sampler scores at once
        _run(worker, step, dict.fromkeys(range(draws), steer))


def time_verifying(worker: Worker, config: EngineConfig) -> Timed:
    runner = worker.runner

    def run(rows: int) -> None:
        runner.forward(step := _decodes(rows, config, runner.info, Sampling()))
        runner.sample(step, {})()

    return _times(run, min(config.max_draws, config.scheduler.max_num_batched_tokens))


def time_drafting(worker: Worker, config: EngineConfig) -> Timed:
    """Of one round."""
    if not (drafter := worker.drafter):
        return [1], [0.0]
    most = min(config.scheduler.max_num_seqs, config.scheduler.max_num_batched_tokens)
    return _times(lambda rows: drafter.draft([[Chunk(i, 0, [0], 1, 0, [0], Sampling()) for i in range(rows)]]), most)


def _decodes(draws: int, config: EngineConfig, info: EngineInfo, sampling: Sampling) -> Step:
    """As few requests as can make so many draws."""
    each = min(1 + config.speculative.most_drafts, info.max_model_len)
    counts = [min(each, draws - first) for first in range(0, draws, each)][: config.scheduler.max_num_seqs]
    return [Chunk(row, 0, [0] * n, n, 0, [0] * -(-n // info.block_size), sampling) for row, n in enumerate(counts)]


def _run(worker: Worker, step: Step, steers: dict[int, Steer]) -> None:
    worker.runner.forward(step)
    worker.runner.sample(step, steers)()
    if drafter := worker.drafter:
        sampling = Sampling(temperature=1.0)
        chunks = [Chunk(each.row, 0, each.token_ids, 0, 0, each.new_block_ids, sampling) for each in step]
        drafter.follow(chunks, list(range(sum(len(each.token_ids) for each in step))))
        # Heads draft from one token, and a draft model also catches up.
        lengths = [len(each.token_ids) if worker.draft_context_len else 1 for each in step]
        drafter.draft(
            [[Chunk(c.row, 0, [0] * n, 1, 0, c.new_block_ids, sampling) for c, n in zip(step, lengths, strict=True)]]
        )


def _times(run: Callable[[int], object], most: int) -> Timed:
    """Sizes take turns, so that a slow moment falls on all. A larger one never counts as faster than a smaller."""
    seconds = dict[int, float]()
    for _ in range(_TIMINGS):
        for rows in sorted({min(rows, most) for rows in _TIMED_ROWS}):
            start = time.perf_counter()
            run(rows)
            seconds[rows] = min(time.perf_counter() - start, seconds.get(rows, math.inf))
            if seconds[rows] > _BOUND_BY_ARITHMETIC * seconds[1]:
                break
    return list(seconds), [min(later for size, later in seconds.items() if size >= rows) for rows in seconds]
