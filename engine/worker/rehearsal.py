"""Made-up steps that take the real path before any request does. They all use block 0, which nobody holds yet."""

from array import array

from tune.engine.config import SchedulerConfig
from tune.engine.protocol import MAX_LOGPROBS, Chunk, Sampling, Steer, Step
from tune.engine.worker.runner import ModelRunner


def warm_up(runner: ModelRunner) -> None:
    """One token, so that the first request meets no cold code or memory."""
    step = [Chunk(0, 0, [0], 1, 0, [0], Sampling(temperature=1.0))]
    runner.forward(step)
    runner.sample(step, {})()


def rehearse(runner: ModelRunner, limits: SchedulerConfig) -> None:
    """Reaches the most memory that a step can take, and every kernel that one can need.

    Each request asks for all that the sampler offers. The largest step goes first, so the others reuse its memory.
    """
    top = min(MAX_LOGPROBS, runner.info.vocab_size)
    sampling = Sampling(temperature=1.0, logprobs=top, prompt_logprobs=top)
    steer = Steer(
        b"\xff" * 4 * -(-runner.info.vocab_size // 32), array("i", [0]).tobytes(), array("f", [0, 1, 0]).tobytes()
    )
    most = limits.max_num_batched_tokens
    for tokens in (most, most, *(1 << power for power in reversed(range(most.bit_length())))):
        step = _step(tokens, min(tokens, limits.max_num_seqs), sampling, runner)
        runner.forward(step)
        runner.sample(step, dict.fromkeys(range(len(step)), steer))()


def _step(tokens: int, requests: int, sampling: Sampling, runner: ModelRunner) -> Step:
    """Up to 64 tokens of the first prompt are scored, which is as many as the sampler takes at once."""
    info, step = runner.info, Step()
    for row in range(requests):
        count = min(tokens - (requests - 1 - row), info.max_model_len)
        blocks, targets = [0] * -(-count // info.block_size), None if row else [0] * min(count, 64)
        step.append(Chunk(row, 0, [0] * count, 1, 0, blocks, sampling, targets))
        tokens -= count
    return step
