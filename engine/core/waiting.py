"""The requests that wait to be admitted."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tune.engine.core.request import Request


def _length_order(request: Request) -> tuple[int, int, int]:
    priority, arrival = request.rank
    return priority, len(request.tokens), arrival


@dataclass
class _Line:
    """The waiting requests of one group, or all that have none."""

    by_rank: list[Request] = field(default_factory=list)
    by_length: list[Request] = field(default_factory=list)
    waits_since: float = 0  # in arrivals; a group waits anew whenever it gives up a place


class WaitingQueue:
    """The answers of one HTTP request are a group, and groups share the batch.

    Within a priority, it is the turn of those with the fewest places in it. A request outside any group has none.
    Among them, `first` has waited the longest for a place, and `shortest` is the shortest.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._latest_arrival = 0
        self._lines: dict[str | None, _Line] = {}
        self._places = Counter[str | None]()  # how many of each group run

    @property
    def first(self) -> Request | None:
        return min((line.by_rank[0] for line in self._lines.values()), key=self._turn, default=None)

    @property
    def shortest(self) -> Request | None:
        heads = (line.by_length[0] for line in self._lines.values())
        return min(heads, key=lambda each: (self._turn(each)[:2], _length_order(each)), default=None)

    def add(self, request: Request) -> None:
        self.num_tokens += len(request.tokens)
        self._latest_arrival = max(self._latest_arrival, request.rank.arrival)
        line = self._lines.setdefault(request.spec.group, _Line())
        bisect.insort(line.by_rank, request)
        bisect.insort(line.by_length, request, key=_length_order)

    def remove(self, request: Request) -> None:
        self.num_tokens -= len(request.tokens)
        line = self._lines[request.spec.group]
        del line.by_rank[bisect.bisect_left(line.by_rank, request)]
        del line.by_length[bisect.bisect_left(line.by_length, _length_order(request), key=_length_order)]
        if not line.by_rank:
            del self._lines[request.spec.group]

    def start(self, request: Request) -> None:
        """Removes a request that takes a place in the batch."""
        if group := request.spec.group:
            self._places[group] += 1
        self.remove(request)

    def note_stop(self, request: Request) -> None:
        """Follows `start`, once the request has given up its place."""
        if group := request.spec.group:
            self._places[group] -= 1
            if not self._places[group]:
                del self._places[group]
            if line := self._lines.get(group):
                line.waits_since = self._latest_arrival + 0.5

    def crowding_out(self, request: Request, running: Sequence[Request]) -> list[Request]:
        """Returns the running requests that may have to make way for a waiting one, in the order in which they would.

        No group loses its last place.
        """
        if not self._places or request.spec.group in self._places:
            return []
        seen, crowd = Counter[str | None](), []
        for each in running:
            seen[group := each.spec.group] += 1
            if group and seen[group] > 1 and each.rank.priority >= request.rank.priority:
                crowd.append((each.rank.priority, seen[group], each))
        return [each for *_, each in sorted(crowd, reverse=True)]

    def _turn(self, request: Request) -> tuple[int, int, float]:
        (priority, arrival), group = request.rank, request.spec.group
        return priority, self._places[group], max(arrival, self._lines[group].waits_since)
