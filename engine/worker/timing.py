"""Times made-up steps, for the pacer. They all use block 0, which nobody holds yet."""

import math
import time
from collections.abc import Callable

from tune.engine.config.schema import EngineConfig
from tune.engine.protocol import Chunk, Drafter, EngineInfo, Executor, Sampling, Step

_TIMED_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_BOUND_BY_ARITHMETIC = 3  # a step that takes so many times as long as one of a single row
_TIMINGS = 3  # of each size, of which the fastest counts

Timed = tuple[list[int], list[float]]  # rows and seconds


def time_verifying(executor: Executor, config: EngineConfig) -> Timed:
    def run(rows: int) -> None:
        executor.forward(step := decodes(rows, config, executor.info, Sampling()), overlap=False)
        executor.sample(step, {})()

    return _times(run, min(config.max_draws, config.scheduler.max_num_batched_tokens))


def time_drafting(drafter: Drafter | None, config: EngineConfig) -> Timed:
    """Of one round."""
    if not drafter:
        return [1], [0.0]
    most = min(config.scheduler.max_num_seqs, config.scheduler.max_num_batched_tokens)
    return _times(lambda rows: drafter.draft([[Chunk(i, 0, [0], 1, 0, [0], Sampling()) for i in range(rows)]]), most)


def first_blocks(tokens: int, info: EngineInfo) -> list[int]:
    return [0] * -(-tokens // info.block_size) * info.groups.count


def decodes(draws: int, config: EngineConfig, info: EngineInfo, sampling: Sampling) -> Step:
    """As few requests as can make so many draws."""
    each = min(1 + config.speculative.most_drafts, info.max_model_len)
    counts = [min(each, draws - first) for first in range(0, draws, each)][: config.scheduler.max_num_seqs]
    return [Chunk(row, 0, [0] * n, n, 0, first_blocks(n, info), sampling) for row, n in enumerate(counts)]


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
