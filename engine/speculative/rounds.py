"""What the proposers that run a model share: the rounds of steps that draft one token after another."""

from msgspec.structs import replace

from tune.engine.protocol import Sampling
from tune.engine.speculative.interface import Drafter
from tune.engine.steps import LAST_SAMPLED, Chunk, Step

_DRAFTING_CHOICE = 1 << 30  # far from any real choice, so that its noise is independent of theirs


def draft_sampling(sampling: Sampling, shares_noise: bool) -> Sampling:
    """Returns how a drafter samples. With the target's own noise, it hits the target's token wherever they agree."""
    choice = sampling.choice if shares_noise else sampling.choice + _DRAFTING_CHOICE
    return replace(sampling, choice=choice, logprobs=None, prompt_logprobs=None)


def run_rounds(drafter: Drafter, firsts: list[Chunk], counts: list[int]) -> list[list[int]]:
    """Runs each first chunk, and then what it samples, until it has its count of drafts. A count may be 0."""
    rounds = [Step(firsts)]
    for num_done in range(1, max(counts)):
        chunks = [
            Chunk(
                row=first.row,
                start=first.start + len(first.token_ids) + num_done - 1,
                token_ids=[LAST_SAMPLED],
                num_logits=1,
            )
            for first, count in zip(firsts, counts, strict=True)
            if count > num_done
        ]
        rounds.append(Step(chunks))
    drafts: dict[int, list[int]] = {first.row: [] for first in firsts}
    for step, results in zip(rounds, drafter.draft(rounds), strict=True):
        for chunk, result in zip(step.chunks, results, strict=True):
            drafts[chunk.row] += result.token_ids
    # Logits that are not finite give -1.
    return [tokens[: tokens.index(-1)] if -1 in tokens else tokens for tokens in drafts.values()]
