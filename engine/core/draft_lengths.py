"""Decides how many tokens each request drafts, so that a step yields the most tokens for its time."""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tune.engine.core.request import Request

_WORTHWHILE = 1.03  # a smaller gain is lost in what the times leave out
_HOPE, _SUREST = 0.7, 0.98  # chances that a draft is accepted: before any was tried, and at most
_PRIOR_TRIES = 2.0
# Evidence fades with each step. So drafts that stopped paying are tried again now and then, at a cost of about 1%.
_SHARED_FADING, _OWN_FADING = 0.995, 0.97
_PAYBACK_TOKENS, _TOKENS_PER_STEP = 256, 2.5  # catching up must pay within so many tokens, at about this pace


class DraftOffer(NamedTuple):
    most: int  # drafts
    kind: int = 0  # offers of one kind are about as likely to be accepted
    behind: int = 0  # tokens that the proposer must first catch up on


@dataclass(frozen=True)
class StepTimes:
    """Seconds against rows, measured up to where they grow in proportion."""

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
class _Tally:
    fading: float
    hits: float = 0.0
    weight: float = 0.0
    step: int = 0

    def at(self, step: int) -> "_Tally":
        kept, self.step = self.fading ** (step - self.step), step
        self.hits, self.weight = self.hits * kept, self.weight * kept
        return self

    def add(self, is_hit: bool, weight: float) -> None:
        self.hits += is_hit
        self.weight += weight

    def ratio(self, prior: float) -> float:
        return (self.hits + _PRIOR_TRIES * prior) / (self.weight + _PRIOR_TRIES)


class DraftLengths:
    """A draft's chance is that of its kind and place, times how its request has fared against those chances.

    Without `verifying`, the time of the target's step, it grants all that fits.
    """

    def __init__(self, verifying: StepTimes | None, drafting: StepTimes = NO_TIME) -> None:
        self._verifying, self._drafting, self._step = verifying, drafting, 0
        self._shared = defaultdict[tuple[int, bool, int], _Tally](lambda: _Tally(_SHARED_FADING))
        self._own = WeakKeyDictionary[Request, _Tally]()

    @property
    def is_adaptive(self) -> bool:
        return self._verifying is not None

    def might_pay(self, tokens: int) -> bool:
        """Once a step is bound by arithmetic, a draft costs as much as a token that is certain."""
        return not self._verifying or tokens < self._verifying.rows[-1]

    def choose(self, tokens: int, room: int, offers: list[tuple[Request, DraftOffer]]) -> list[int]:
        """Takes drafts in order of their chance to stand, as far as that gives the best rate."""
        self._step += 1
        drafts = []
        for index, (request, offer) in enumerate(offers):
            luck, chance = self._own_tally(request).ratio(1.0), 1.0
            for place, rate in enumerate(self._rates(request, offer, offer.most)):
                chance *= min(rate * luck, _SUREST)
                drafts.append((-chance, place, index))
        drafts = sorted(drafts)[:room]
        counts = [0] * len(offers)
        for _, _, index in drafts[: self._best_count(tokens, drafts, offers)]:
            counts[index] += 1
        return counts

    def learn(self, request: Request, offer: DraftOffer, drafted: int, accepted: int) -> None:
        """Drafts after the first that failed say nothing."""
        for place, rate in enumerate(self._rates(request, offer, min(drafted, accepted + 1))):
            self._own_tally(request).add(place < accepted, rate)
            self._shared_tally(request, offer, place).add(place < accepted, 1)

    def _best_count(
        self, tokens: int, drafts: list[tuple[float, int, int]], offers: list[tuple[Request, DraftOffer]]
    ) -> int:
        if not (verifying := self._verifying):
            return len(drafts)
        best_rate, best_count = _WORTHWHILE * tokens / verifying.of(tokens), 0
        expected, drafting_s, in_round = float(tokens), 0.0, defaultdict[int, int](int)
        for count, (minus_chance, place, index) in enumerate(drafts, 1):
            expected -= minus_chance
            in_round[place] += 1
            drafting_s += self._drafting.of(in_round[place]) - self._drafting.of(in_round[place] - 1)
            if not place and (behind := offers[index][1].behind):
                steps_left = min(offers[index][0].num_left, _PAYBACK_TOKENS) / _TOKENS_PER_STEP
                drafting_s += (self._drafting.of(1 + behind) - self._drafting.of(1)) / max(steps_left, 1)
            if (rate := expected / (verifying.of(tokens + count) + drafting_s)) > best_rate:
                best_rate, best_count = rate, count
        return best_count

    def _rates(self, request: Request, offer: DraftOffer, places: int) -> list[float]:
        """A place that has seldom been tried is taken to be like the one before it."""
        rates = [_HOPE]
        for place in range(places):
            rates.append(self._shared_tally(request, offer, place).ratio(rates[-1]))
        return rates[1:]

    def _shared_tally(self, request: Request, offer: DraftOffer, place: int) -> _Tally:
        return self._shared[offer.kind, request.spec.sampling.temperature > 0, place].at(self._step)

    def _own_tally(self, request: Request) -> _Tally:
        return self._own.setdefault(request, _Tally(_OWN_FADING)).at(self._step)
