"""Drafts with heads that read the target's hidden states: EAGLE and Medusa."""

from tune.engine.config.schema import SpeculativeConfig
from tune.engine.core.pacing import Offer
from tune.engine.core.request import Request
from tune.engine.core.scheduler import Plan
from tune.engine.core.speculation import Proposer, Wish
from tune.engine.protocol import Chunk, Drafter
from tune.engine.speculative.rounds import draft, drafting


class HeadsProposer(Proposer):
    """At each position the heads get the target's state there, and the token after it. They use the target's blocks.

    So the end of a block's EAGLE cache depends on the token after the block, and a prefix hit gives up its last one.
    """

    follows_every_step = True

    def __init__(self, settings: SpeculativeConfig, drafter: Drafter) -> None:
        self.hit_blocks_dropped = int(settings.method == "eagle")
        self._drafter, self._shares_noise = drafter, not settings.rejects
        self._followed: dict[Request, int] = {}  # the positions up to the one whose state the heads hold

    def offer(self, request: Request) -> Offer | None:
        return Offer(self._drafter.depth) if self._followed.get(request) == len(request.tokens) - 1 else None

    def propose(self, wishes: list[Wish]) -> list[list[int]]:
        firsts = [
            Chunk(chunk.row, chunk.start - 1, chunk.token_ids[:1], 1, chunk.first_new_block, chunk.new_block_ids, None)
            for _, chunk, _ in wishes
        ]
        return draft(self._drafter, firsts, [wish.length for wish in wishes])

    def observe(self, plan: Plan) -> None:
        """Requests that have just ended count too, since their blocks are published."""
        step, sources, first = [], list[int](), 0
        for request, chunk in plan:
            count = request.num_computed - chunk.start
            tokens = request.tokens[chunk.start + 1 : request.num_computed + 1]
            tokens += [0] * (count - len(tokens))  # if it ended without a token
            sampling = chunk.sampling and drafting(chunk.sampling, self._shares_noise)
            step.append(Chunk(chunk.row, chunk.start, tokens, 0, chunk.first_new_block, chunk.new_block_ids, sampling))
            sources += range(first, first + count)
            first += len(chunk.token_ids)
            if count and request.row is not None:
                self._followed[request] = request.num_computed
        self._drafter.follow(step, sources)

    def release(self, request: Request) -> None:
        self._followed.pop(request, None)
