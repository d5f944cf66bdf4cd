"""Made-up steps that take the real path before any request does. They all use block 0, which nobody holds yet."""

import math
from array import array

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.protocol import MAX_LOGPROBS, Chunk, LogitsEdits, Sampling, Step, StepResult
from tune.engine.worker.assembly import Worker
from tune.engine.worker.timing import decodes, first_blocks


def warm_up(worker: Worker) -> None:
    """One token, so that the first request meets no cold code or memory, and no model that only gives NaN."""
    info = worker.runner.info
    sampling, blocks = Sampling(temperature=1.0), first_blocks(1, info)
    for result in _run(worker, [Chunk(0, 0, [0], int(info.generates), 0, blocks, sampling, embeds=True)], {}):
        if -1 in result.token_ids or not all(map(math.isfinite, array("f", result.embedding or b""))):
            raise ConfigError(
                f"the model's output is not finite in {info.dtype}; try a wider model.dtype, or another checkpoint"
            )


def rehearse(worker: Worker, config: EngineConfig) -> None:
    """Reaches the most memory that a step can take, and every kernel that one can need.

    Each request asks for all that the sampler offers. The largest step goes first, so the others reuse its memory.
    """
    info = worker.runner.info
    top = min(MAX_LOGPROBS, info.vocab_size)
    sampling = Sampling(temperature=1.0, logprobs=top, prompt_logprobs=top)
    steer = LogitsEdits(
        b"\xff" * 4 * -(-info.vocab_size // 32), array("i", [0]).tobytes(), array("f", [0, 1, 0]).tobytes()
    )
    most = config.scheduler.max_num_batched_tokens
    for tokens in (most, most, *(1 << power for power in reversed(range(most.bit_length())))):
        step = decodes(min(tokens, config.max_draws), config, info, sampling)
        draws, spare = sum(chunk.num_logits for chunk in step), tokens - sum(len(chunk.token_ids) for chunk in step)
        for chunk in step:  # prompts take the rest of the budget
            more = min(spare, info.max_model_len - len(chunk.token_ids))
            chunk.token_ids, spare = chunk.token_ids + [0] * more, spare - more
            chunk.new_block_ids = first_blocks(len(chunk.token_ids), info)
        step[0].targets = step[0].token_ids[:64]  # as many as the sampler scores at once
        _run(worker, step, dict.fromkeys(range(draws), steer))


def _run(worker: Worker, step: Step, steers: dict[int, LogitsEdits]) -> StepResult:
    worker.runner.forward(step)
    sampled = worker.runner.sample(step, steers)()
    if drafter := worker.drafter:
        sampling = Sampling(temperature=1.0)
        groups = worker.runner.info.groups.count if drafter.context_len else 1  # a draft model has only one
        chunks = [Chunk(each.row, 0, each.token_ids, 0, 0, each.new_block_ids[::groups], sampling) for each in step]
        drafter.follow(chunks, list(range(sum(len(each.token_ids) for each in step))))
        # Heads draft from one token, and a draft model also catches up.
        lengths = [len(each.token_ids) if drafter.context_len else 1 for each in step]
        drafter.draft(
            [[Chunk(c.row, 0, [0] * n, 1, 0, c.new_block_ids, sampling) for c, n in zip(chunks, lengths, strict=True)]]
        )
    return sampled
