"""Drafts with heads that read the target's hidden states: EAGLE and Medusa."""

from tune.engine.config.schema import SpeculativeConfig
from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.core.speculation import DraftRequest, Proposer
from tune.engine.protocol import Chunk, Step
from tune.engine.speculative.interface import Drafter
from tune.engine.speculative.rounds import draft_sampling, run_rounds


class HeadsProposer(Proposer):
    """The core's half of draft heads, which use the target's blocks.

    At each position the heads get the target's state there, and the token after it. So the end of a block's EAGLE cache
    depends on the token after the block, and a prefix hit gives up its last block.
    """

    follows_every_step = True

    def __init__(self, settings: SpeculativeConfig, drafter: Drafter) -> None:
        self.hit_blocks_dropped = 1 if settings.method == "eagle" else 0
        self._drafter = drafter
        self._shares_noise = not settings.rejects
        self._num_followed: dict[Request, int] = {}  # the positions up to the one whose state the heads hold

    def offer(self, request: Request) -> DraftOffer | None:
        is_up_to_date = self._num_followed.get(request) == len(request.tokens) - 1
        return DraftOffer(self._drafter.depth) if is_up_to_date else None

    def propose(self, wanted: list[DraftRequest]) -> list[list[int]]:
        firsts = [
            Chunk(
                row=chunk.row,
                start=chunk.start - 1,
                token_ids=chunk.token_ids[:1],
                num_logits=1,
                new_blocks=chunk.new_blocks,
            )
            for _, chunk, _ in wanted
        ]
        return run_rounds(self._drafter, firsts, [each.length for each in wanted])

    def observe(self, batch: ScheduledBatch) -> None:
        """Shows the heads what a step has committed. Requests that ended count too, as their blocks are published."""
        chunks = []
        sources: list[int] = []  # the indices, among the target's tokens, of those that were kept
        first = 0
        for request, chunk in batch:
            num_kept = request.num_computed - chunk.start
            next_tokens = request.tokens[chunk.start + 1 : request.num_computed + 1]
            next_tokens += [0] * (num_kept - len(next_tokens))  # if it ended without a token
            chunks.append(
                Chunk(
                    row=chunk.row,
                    start=chunk.start,
                    token_ids=next_tokens,
                    num_logits=0,
                    new_blocks=chunk.new_blocks,
                    sampling=draft_sampling(chunk.sampling, self._shares_noise) if chunk.sampling else None,
                )
            )
            sources += range(first, first + num_kept)
            first += len(chunk.token_ids)
            if num_kept and request.row is not None:
                self._num_followed[request] = request.num_computed
        self._drafter.follow(Step(chunks), sources)

    def release(self, request: Request) -> None:
        self._num_followed.pop(request, None)
