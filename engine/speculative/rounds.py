"""What the proposers that run a model share: the steps that draft one token after another."""

from msgspec.structs import replace

from tune.engine.protocol import LAST_DRAWN, Chunk, Drafter, Sampling

_DRAFTING_CHOICE = 1 << 30  # far from any real choice


def drafting(sampling: Sampling, shares_noise: bool) -> Sampling:
    """With the target's own noise, a drafter draws the target's token wherever their distributions are close."""
    choice = sampling.choice if shares_noise else sampling.choice + _DRAFTING_CHOICE
    return replace(sampling, choice=choice, logprobs=None, prompt_logprobs=None)


def draft(drafter: Drafter, firsts: list[Chunk], counts: list[int]) -> list[list[int]]:
    """Runs each first chunk, and then what it draws, until it has drawn its count. A count may be 0."""
    rounds = [firsts] + [
        [
            Chunk(first.row, first.start + len(first.token_ids) + done - 1, [LAST_DRAWN], 1, 0, [], None)
            for first, count in zip(firsts, counts, strict=True)
            if count > done
        ]
        for done in range(1, max(counts))
    ]
    drafts: dict[int, list[int]] = {first.row: [] for first in firsts}
    for step, sampled in zip(rounds, drafter.draft(rounds), strict=True):
        for chunk, result in zip(step, sampled, strict=True):
            drafts[chunk.row] += result.token_ids
    # Logits that are not finite draw -1.
    return [tokens[: tokens.index(-1)] if -1 in tokens else tokens for tokens in drafts.values()]
