"""Drafts with heads that read the target's hidden states: EAGLE, Medusa, and layers for multi-token prediction."""

from tune.engine.config.schema import EngineConfig
from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.core.speculation import DraftRequest, Proposer
from tune.engine.speculative.backlog import Backlog
from tune.engine.speculative.interface import Drafter
from tune.engine.speculative.rounds import run_rounds
from tune.engine.steps import Chunk


class HeadsProposer(Proposer):
    """The core's half of draft heads, which use the target's blocks.

    At each position the heads get the target's state there, and the token after it. So the end of a block of their
    cache depends on the token after the block, and a prefix hit gives up its last block. A hit that ends at a snapshot
    cannot, so one position there may have been followed with another request's token.
    """

    runs_a_model = True

    def __init__(self, config: EngineConfig, drafter: Drafter) -> None:
        has_cache = config.speculative.has_cached_heads
        self.hit_blocks_dropped = 1 if has_cache else 0
        # A KV store takes a block as soon as it is committed, with the heads' part of it.
        self.follows_every_step = has_cache and bool(config.connector)
        self._drafter = drafter
        self._backlog = Backlog(config)
        self._num_observed: dict[Request, int] = {}  # the positions up to the latest whose state the workers hold

    def offer(self, request: Request) -> DraftOffer | None:
        """The backlog does not count as being behind, since it is followed sooner or later in any case."""
        has_state = self._num_observed.get(request) == len(request.tokens) - 1
        return DraftOffer(self._drafter.depth) if has_state else None

    def propose(self, wanted: list[DraftRequest]) -> list[list[int]]:
        self._catch_up()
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

    def launch(self, batch: ScheduledBatch) -> None:
        # Not at the commit, when a later step's forward pass may be running on another thread.
        self._backlog.send_due(self._drafter)
        self._backlog.reserve(batch)

    def observe(self, batch: ScheduledBatch) -> None:
        self._backlog.add(batch)
        for request, chunk in batch:
            if request.num_computed > chunk.start and request.row is not None:
                self._num_observed[request] = request.num_computed
        if self.follows_every_step:
            self._catch_up()

    def release(self, request: Request) -> None:
        self._num_observed.pop(request, None)
        self._backlog.note_stop(request)

    def _catch_up(self) -> None:
        self._backlog.close()
        self._backlog.send_due(self._drafter)
