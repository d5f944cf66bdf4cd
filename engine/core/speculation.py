"""Speculative decoding in the core: adds drafts to a step's decodes, and learns from what became of them.

A `Proposer` guesses the tokens, `DraftLengths` decides how many are worth guessing, and the scheduler verifies them.
"""

from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from tune.engine.core.draft_lengths import DraftLengths, DraftOffer
from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.core.scheduler import Scheduler
from tune.engine.steps import Chunk

# Drafting needs a request's last token, so no step may be in flight. After a step for which it did not pay, so many
# steps run ahead before it is considered again.
_STEPS_AHEAD = 8


class DraftRequest(NamedTuple):
    """Asks a proposer for so many drafts after a decode."""

    request: Request
    chunk: Chunk  # its decode, which has blocks for the drafts
    length: int


class Proposer(Protocol):
    """Guesses a request's next tokens. It must not drop a draft for its value, or rejection sampling is biased."""

    follows_every_step: bool = False  # whether it runs after each commit, so that no step may run ahead
    runs_a_model: bool = False  # on the last stage, where it would wait for any step in flight
    hit_blocks_dropped: int = 0  # from the end of a prefix hit, because its own cache there is not reusable

    def offer(self, request: Request) -> DraftOffer | None:
        """Says what it could draft after the request's last token."""

    def propose(self, wanted: list[DraftRequest]) -> list[list[int]]:
        """Returns up to the wanted number of drafts for each request."""

    def launch(self, batch: ScheduledBatch) -> None:
        """Is called just before each step's forward pass, when it has its drafts."""
        return

    def observe(self, batch: ScheduledBatch) -> None:
        """Is called after each step's commit."""
        return

    def release(self, request: Request) -> None:
        """Is called when a request gives up its row."""

    def forget_prefixes(self) -> None:
        """Is called when the prefix cache is reset."""
        return


class NoSpeculation:
    """Takes the place of `Speculation` when that is off."""

    may_run_ahead = True
    may_share_a_pipeline = True
    hit_blocks_dropped = 0

    def add_drafts(self, scheduler: Scheduler, batch: ScheduledBatch, steps_in_flight: int) -> None:
        pass

    def observe(self, batch: ScheduledBatch) -> None:
        pass

    def release(self, request: Request) -> None:
        pass

    def forget_prefixes(self) -> None:
        pass


class Speculation:
    """Extends each scheduled decode by up to `max_drafts` of a proposer's drafts."""

    def __init__(self, proposer: Proposer, lengths: DraftLengths, max_drafts: int) -> None:
        self.proposer = proposer
        self.hit_blocks_dropped = proposer.hit_blocks_dropped
        self._lengths = lengths
        self._max_drafts = max_drafts
        self._steps_ahead = 0  # that may still run ahead before drafting is considered again
        self._offers = WeakKeyDictionary[Request, DraftOffer]()  # behind the drafts in flight

    @property
    def may_run_ahead(self) -> bool:
        """Whether a step may start before the one before it is committed."""
        return self._steps_ahead > 0 and not self.proposer.follows_every_step

    @property
    def may_share_a_pipeline(self) -> bool:
        """Whether each stage of a pipeline may have a step of its own in flight."""
        must_run_a_model = self.proposer.runs_a_model and not self._lengths.is_adaptive
        return not self.proposer.follows_every_step and not must_run_a_model

    def add_drafts(self, scheduler: Scheduler, batch: ScheduledBatch, steps_in_flight: int) -> None:
        """Completes a step that is about to run."""
        self._draft(scheduler, batch, steps_in_flight)
        self.proposer.launch(batch)

    def _draft(self, scheduler: Scheduler, batch: ScheduledBatch, steps_in_flight: int) -> None:
        """Gives drafts what is left of the step's budget."""
        if steps_in_flight >= (1 if self.proposer.runs_a_model else scheduler.stages):
            self._steps_ahead -= 1
            return
        tokens = sum(len(chunk.token_ids) for _, chunk in batch)
        room = scheduler.policy.room_for_drafts(batch)
        offered = self._offered(scheduler, batch) if room and self._lengths.might_pay(tokens) else []
        counts = self._lengths.choose(tokens, room, [(request, offer) for request, _, offer in offered])

        wanted = []
        for (request, chunk, offer), count in zip(offered, counts, strict=True):
            self._offers[request] = offer
            fitting = scheduler.reserve_for_drafts(request, chunk, count) if count else 0
            if fitting:
                wanted.append(DraftRequest(request, chunk, fitting))
        if not wanted:
            self._steps_ahead = _STEPS_AHEAD if self._lengths.is_adaptive else 0
            return
        self._steps_ahead = 0
        for each, drafts in zip(wanted, self.proposer.propose(wanted), strict=True):
            scheduler.add_drafts(each.request, each.chunk, drafts)

    def observe(self, batch: ScheduledBatch) -> None:
        """Learns how many drafts of a committed step were accepted."""
        for request, chunk in batch:
            if chunk.num_logits > 1 and not request.finish_reason:
                # The accepted drafts and one sample. There is none if the sample was discarded.
                gained = len(request.tokens) - chunk.start - 1
                if gained:
                    self._lengths.learn(request, self._offers[request], chunk.num_logits - 1, gained - 1)
        self.proposer.observe(batch)

    def release(self, request: Request) -> None:
        self.proposer.release(request)

    def forget_prefixes(self) -> None:
        self.proposer.forget_prefixes()

    def _offered(self, scheduler: Scheduler, batch: ScheduledBatch) -> list[tuple[Request, Chunk, DraftOffer]]:
        threshold = scheduler.limits.long_prefill_token_threshold
        max_drafts = min(self._max_drafts, threshold - 1) if threshold else self._max_drafts
        offered = []
        for request, chunk in batch:
            most = min(max_drafts, request.num_left - 1)
            is_decode = chunk.num_logits and len(chunk.token_ids) == 1 and request.prompt_scores is None
            offer = self.proposer.offer(request) if is_decode and most > 0 else None
            if offer:
                offered.append((request, chunk, offer._replace(most=min(most, offer.most))))
        return offered
