"""Decides how many tokens each request drafts, so that a step yields the most tokens for its time."""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tune.engine.core.request import Request

_MIN_SPEEDUP = 1.03  # a smaller predicted gain is lost in the overheads that the step times leave out
_FIRST_ACCEPTANCE = 0.7  # the chance that a draft is accepted, before any has been tried
_MAX_ACCEPTANCE = 0.98
_PRIOR_TRIES = 2.0  # the weight of a prior, in drafts
# Counts decay with each step. So drafts that stopped paying are tried again now and then, at a cost of about 1%.
_SHARED_DECAY = 0.995
_OWN_DECAY = 0.97
# A draft model that lags behind a request must catch up first. That must pay within so many tokens, at about this pace.
_PAYBACK_TOKENS = 256
_TOKENS_PER_STEP = 2.5


class DraftOffer(NamedTuple):
    """What a proposer could draft for a request."""

    most: int  # drafts
    kind: int = 0  # offers of one kind are about as likely to be accepted
    behind: int = 0  # tokens that the proposer must first catch up on


@dataclass(frozen=True)
class StepTimes:
    """A step's time by its number of rows. It is measured up to where time grows in proportion to rows."""

    rows: list[int]  # rising from 1
    seconds: list[float]

    def of(self, rows: int) -> float:
        if not rows or rows >= self.rows[-1]:
            return self.seconds[-1] * rows / self.rows[-1]
        at = bisect.bisect_right(self.rows, rows) - 1
        slope = (self.seconds[at + 1] - self.seconds[at]) / (self.rows[at + 1] - self.rows[at])
        return self.seconds[at] + slope * (rows - self.rows[at])


NO_TIME = StepTimes([1], [0.0])


@dataclass
class _DecayingRatio:
    """A count of accepted drafts against a total, both of which decay from step to step."""

    decay: float
    accepted: float = 0.0
    total: float = 0.0
    step: int = 0

    def decayed_to(self, step: int) -> "_DecayingRatio":
        kept = self.decay ** (step - self.step)
        self.accepted *= kept
        self.total *= kept
        self.step = step
        return self

    def add(self, is_accepted: bool, weight: float) -> None:
        self.accepted += is_accepted
        self.total += weight

    def ratio(self, prior: float) -> float:
        return (self.accepted + _PRIOR_TRIES * prior) / (self.total + _PRIOR_TRIES)


# A draft that could be made: minus the chance that it and all before it are accepted, so that the likeliest sorts
# first; its position among its request's drafts; and the index of its offer.
_Candidate = tuple[float, int, int]


class DraftLengths:
    """The policy for how many tokens to draft. It learns acceptance rates, and weighs them against step times.

    A draft's chance is the rate of its kind and position over all requests, times how its own request has fared
    against those rates. `verifying` is the time of the target's step. Without it, every draft that fits is made.
    `drafting` is the time of a round of drafts, and `first_round` that of a step's first, if it takes longer.
    """

    def __init__(
        self, verifying: StepTimes | None, drafting: StepTimes = NO_TIME, first_round: StepTimes | None = None
    ) -> None:
        self._verifying = verifying
        self._drafting = drafting
        self._first_round = first_round or drafting
        self._step = 0
        # By the offer's kind, whether the request samples at random, and the draft's position.
        self._shared = defaultdict[tuple[int, bool, int], _DecayingRatio](lambda: _DecayingRatio(_SHARED_DECAY))
        self._own = WeakKeyDictionary[Request, _DecayingRatio]()

    @property
    def is_adaptive(self) -> bool:
        return self._verifying is not None

    def might_pay(self, tokens: int) -> bool:
        """Whether to draft at all. Once a step is compute-bound, a draft costs as much as a token that is certain."""
        return not self._verifying or tokens < self._verifying.rows[-1]

    def choose(self, tokens: int, room: int, offers: list[tuple[Request, DraftOffer]]) -> list[int]:
        """Returns how many tokens to draft for each offer, in a step that has `tokens` and `room` for more."""
        self._step += 1
        candidates: list[_Candidate] = []
        for index, (request, offer) in enumerate(offers):
            own_factor = self._own_acceptance(request).ratio(1.0)
            chance = 1.0
            for position, rate in enumerate(self._rates(request, offer, offer.most)):
                chance *= min(rate * own_factor, _MAX_ACCEPTANCE)
                candidates.append((-chance, position, index))
        candidates = sorted(candidates)[:room]
        counts = [0] * len(offers)
        for _, _, index in candidates[: self._best_count(tokens, candidates, offers)]:
            counts[index] += 1
        return counts

    def learn(self, request: Request, offer: DraftOffer, drafted: int, accepted: int) -> None:
        """Counts the drafts up to the first that was rejected. Those after it say nothing."""
        for position, rate in enumerate(self._rates(request, offer, min(drafted, accepted + 1))):
            self._own_acceptance(request).add(position < accepted, rate)
            self._shared_acceptance(request, offer, position).add(position < accepted, 1)

    def _best_count(self, tokens: int, candidates: list[_Candidate], offers: list[tuple[Request, DraftOffer]]) -> int:
        """Returns how many of the leading candidates give the most expected tokens a second."""
        verifying = self._verifying
        if not verifying:
            return len(candidates)
        best_rate = _MIN_SPEEDUP * tokens / verifying.of(tokens)
        best_count = 0
        expected_tokens = float(tokens)
        drafting_s = 0.0
        rows_in_round = defaultdict[int, int](int)  # the drafter runs one step for each position
        for count, (minus_chance, position, index) in enumerate(candidates, 1):
            expected_tokens -= minus_chance
            rows_in_round[position] += 1
            round_times = self._drafting if position else self._first_round
            drafting_s += round_times.of(rows_in_round[position]) - round_times.of(rows_in_round[position] - 1)
            request, offer = offers[index]
            if position == 0 and offer.behind:
                steps_left = min(request.num_left, _PAYBACK_TOKENS) / _TOKENS_PER_STEP
                drafting_s += (self._drafting.of(1 + offer.behind) - self._drafting.of(1)) / max(steps_left, 1)
            rate = expected_tokens / (verifying.of(tokens + count) + drafting_s)
            if rate > best_rate:
                best_rate = rate
                best_count = count
        return best_count

    def _rates(self, request: Request, offer: DraftOffer, count: int) -> list[float]:
        """Returns the acceptance rate at each position. One that was seldom tried is taken to be like the last."""
        rates = [_FIRST_ACCEPTANCE]
        for position in range(count):
            rates.append(self._shared_acceptance(request, offer, position).ratio(rates[-1]))
        return rates[1:]

    def _shared_acceptance(self, request: Request, offer: DraftOffer, position: int) -> _DecayingRatio:
        return self._shared[offer.kind, request.submitted.sampling.temperature > 0, position].decayed_to(self._step)

    def _own_acceptance(self, request: Request) -> _DecayingRatio:
        return self._own.setdefault(request, _DecayingRatio(_OWN_DECAY)).decayed_to(self._step)
