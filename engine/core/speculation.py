"""Adds drafts to a step's decodes, and learns from what became of them. The scheduler verifies them."""

from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from tune.engine.core.pacing import Offer, Pacer
from tune.engine.core.request import Request
from tune.engine.core.scheduler import Plan, Scheduler
from tune.engine.protocol import Chunk

# Drafting needs a request's last token, so no step may be in flight. After a step for which it did not pay, so many
# steps run ahead before it is considered again.
_STEPS_AHEAD = 8


class Wish(NamedTuple):
    request: Request
    chunk: Chunk  # its decode, with blocks for the drafts
    length: int


class Proposer(Protocol):
    """Guesses tokens. It must not drop a draft because of its value, or rejection sampling would be biased."""

    follows_every_step: bool = False  # whether it needs each step's hidden states, so that none may run ahead
    runs_a_model: bool = False  # on the last stage, where it would wait for any step in flight
    hit_blocks_dropped: int = 0

    def offer(self, request: Request) -> Offer | None:
        """Says what it could draft after the request's last token."""

    def propose(self, wishes: list[Wish]) -> list[list[int]]:
        """Returns up to the wished number of drafts for each."""

    def observe(self, plan: Plan) -> None:
        """Follows each step's commit."""
        return

    def release(self, request: Request) -> None:
        """The request has given up its row."""

    def forget_prefixes(self) -> None:
        return


class NoSpeculation:
    may_run_ahead = may_share_a_pipeline = True

    def attach(self, scheduler: Scheduler) -> None:
        pass

    def add_drafts(self, plan: Plan, steps_in_flight: int) -> None:
        pass

    def observe(self, plan: Plan) -> None:
        pass

    def forget_prefixes(self) -> None:
        pass


class Speculation:
    def __init__(self, proposer: Proposer, pacer: Pacer, most_drafts: int) -> None:
        self.proposer, self._pacer, self._most_drafts = proposer, pacer, most_drafts
        self._steps_ahead = 0
        self._offers = WeakKeyDictionary[Request, Offer]()  # behind the drafts in flight

    @property
    def may_run_ahead(self) -> bool:
        return self._steps_ahead > 0 and not self.proposer.follows_every_step

    @property
    def may_share_a_pipeline(self) -> bool:
        must_run_a_model = self.proposer.runs_a_model and not self._pacer.is_adaptive
        return not self.proposer.follows_every_step and not must_run_a_model

    def attach(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.on_stop, scheduler.tables.hit_blocks_dropped = self.proposer.release, self.proposer.hit_blocks_dropped

    def add_drafts(self, plan: Plan, steps_in_flight: int) -> None:
        """Drafts get what is left of the step's budget."""
        if steps_in_flight >= (1 if self.proposer.runs_a_model else self._scheduler.stages):
            self._steps_ahead -= 1
            return
        scheduler, tokens = self._scheduler, sum(len(chunk.token_ids) for _, chunk in plan)
        room = scheduler.limits.max_num_batched_tokens - tokens
        offered = self._offered(plan) if room and self._pacer.might_pay(tokens) else []
        counts = self._pacer.choose(tokens, room, [(request, offer) for request, _, offer in offered])
        self._offers.update((request, offer) for request, _, offer in offered)
        wishes = [
            Wish(request, chunk, fitting)
            for (request, chunk, _), count in zip(offered, counts, strict=True)
            if count and (fitting := scheduler.make_room(request, chunk, count))
        ]
        self._steps_ahead = 0 if wishes or not self._pacer.is_adaptive else _STEPS_AHEAD
        for wish, drafts in zip(wishes, self.proposer.propose(wishes) if wishes else [], strict=True):
            scheduler.add_drafts(wish.request, wish.chunk, drafts)

    def observe(self, plan: Plan) -> None:
        for request, chunk in plan:
            # One token follows the accepted drafts. There is none if the draw was put off.
            if chunk.num_logits > 1 and not request.finish_reason and (gained := len(request.tokens) - chunk.start - 1):
                self._pacer.learn(request, self._offers[request], chunk.num_logits - 1, gained - 1)
        self.proposer.observe(plan)

    def forget_prefixes(self) -> None:
        self.proposer.forget_prefixes()

    def _offered(self, plan: Plan) -> list[tuple[Request, Chunk, Offer]]:
        offered, threshold = [], self._scheduler.limits.long_prefill_token_threshold
        most_drafts = min(self._most_drafts, threshold - 1) if threshold else self._most_drafts
        for request, chunk in plan:
            most = min(most_drafts, request.num_left - 1)
            is_decode = chunk.num_logits and len(chunk.token_ids) == 1 and request.prompt_scores is None
            if is_decode and most > 0 and (offer := self.proposer.offer(request)):
                offered.append((request, chunk, offer._replace(most=min(most, offer.most))))
        return offered
