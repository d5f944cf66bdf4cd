"""The committed positions that heads have not yet followed, merged into few and large steps.

Following costs little for each position, and much for each call. So the target's states wait in a ring on the workers,
the stash, and the heads catch up on many steps at once. Their cache thus replays the target's, late but in the same
order, and no position that a draft reads is left unwritten.
"""

from dataclasses import dataclass, field

from tune.engine.config.schema import EngineConfig
from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.speculative.interface import Drafter
from tune.engine.speculative.rounds import draft_sampling
from tune.engine.steps import Chunk, Step


@dataclass(slots=True)
class _Unfollowed:
    """One request's positions in the backlog."""

    chunk: Chunk  # has the token after each
    sources: list[int] = field(default_factory=list)  # the stash's row for each


class Backlog:
    """Gives each step its rows of the stash, and collects what it commits."""

    def __init__(self, config: EngineConfig) -> None:
        self._shares_noise = not config.speculative.rejects
        self._max_tokens = config.scheduler.max_num_batched_tokens
        self._bulk_tokens = config.max_unfollowed
        self._stash_rows = config.stash_rows
        self._next_row = 0
        self._due: list[tuple[Step, list[int]]] = []  # the arguments of `Drafter.follow`
        # The step that is still being merged:
        self._open: dict[Request, _Unfollowed] = {}
        self._num_stashed = 0  # its rows of the stash, with those of rejected drafts
        self._has_stopped_request = False

    def reserve(self, batch: ScheduledBatch) -> None:
        """Tells a step that is about to run where to stash its states."""
        for _, chunk in batch:
            chunk.stash_row = self._next_row
            self._next_row = (self._next_row + len(chunk.token_ids)) % self._stash_rows

    def add(self, batch: ScheduledBatch) -> None:
        """Takes a committed step. Requests that ended count too, as their blocks are published."""
        num_tokens = sum(len(chunk.token_ids) for _, chunk in batch)
        if self._num_stashed + num_tokens > self._max_tokens or self._must_come_later(batch):
            self.close()
        for request, chunk in batch:
            self._merge(request, chunk)
            self._has_stopped_request |= request.row is None
        self._num_stashed += num_tokens
        if self._num_stashed >= self._bulk_tokens:
            self.close()

    def note_stop(self, request: Request) -> None:
        self._has_stopped_request |= request in self._open

    def close(self) -> None:
        """Makes all that has been added due."""
        if self._open:
            merged = self._open.values()
            self._due.append((Step([each.chunk for each in merged]), [row for each in merged for row in each.sources]))
        self._open = {}
        self._num_stashed = 0
        self._has_stopped_request = False

    def send_due(self, drafter: Drafter) -> None:
        while self._due:
            drafter.follow(*self._due.pop(0))

    def _must_come_later(self, batch: ScheduledBatch) -> bool:
        """Whether a step copies blocks, or may reuse a stopped request's row or blocks. One step has no order."""
        return any(
            (chunk.state and chunk.state.sources) or (self._has_stopped_request and chunk.new_blocks)
            for _, chunk in batch
        )

    def _merge(self, request: Request, chunk: Chunk) -> None:
        unfollowed = self._open.get(request)
        if unfollowed is None:
            sampling = draft_sampling(chunk.sampling, self._shares_noise) if chunk.sampling else None
            empty = Chunk(
                row=chunk.row, start=chunk.start, token_ids=[], num_logits=0, state=chunk.state, sampling=sampling
            )
            unfollowed = self._open[request] = _Unfollowed(empty)
        num_kept = request.num_computed - chunk.start
        next_tokens = request.tokens[chunk.start + 1 : request.num_computed + 1]
        unfollowed.chunk.token_ids += next_tokens + [0] * (num_kept - len(next_tokens))  # if it ended without a token
        unfollowed.chunk.new_blocks += chunk.new_blocks
        unfollowed.sources += range(chunk.stash_row, chunk.stash_row + num_kept)
