"""The requests that wait to be admitted."""

import bisect
from collections import Counter
from collections.abc import Sequence

from tune.engine.core.request import Request


def _length_order(request: Request) -> tuple[int, int, int]:
    priority, arrival = request.rank
    return priority, len(request.tokens), arrival


class WaitingQueue:
    """Keeps them in two orders: by turn, and within each priority by length.

    The answers of one HTTP request are a group. Within a priority, it is the turn of whoever has the fewest places in
    the batch, and among those of the earliest. A request outside any group has none.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._by_group: dict[str | None, list[Request]] = {}  # each in order of rank
        self._by_length: list[Request] = []
        self._places = Counter[str | None]()  # how many of each group run

    @property
    def first(self) -> Request | None:
        return min((requests[0] for requests in self._by_group.values()), key=self._turn, default=None)

    @property
    def shortest(self) -> Request | None:
        return self._by_length[0] if self._by_length else None

    def add(self, request: Request) -> None:
        self.num_tokens += len(request.tokens)
        bisect.insort(self._by_group.setdefault(request.spec.group, []), request)
        bisect.insort(self._by_length, request, key=_length_order)

    def remove(self, request: Request) -> None:
        self.num_tokens -= len(request.tokens)
        group = self._by_group[request.spec.group]
        del group[bisect.bisect_left(group, request)]
        if not group:
            del self._by_group[request.spec.group]
        del self._by_length[bisect.bisect_left(self._by_length, _length_order(request), key=_length_order)]

    def start(self, request: Request) -> None:
        """Removes a request that takes a place in the batch."""
        self.remove(request)
        if request.spec.group:
            self._places[request.spec.group] += 1

    def note_stop(self, request: Request) -> None:
        """Follows `start`, once the request has given up its place."""
        if group := request.spec.group:
            self._places[group] -= 1
            if not self._places[group]:
                del self._places[group]

    def crowding_out(self, request: Request, running: Sequence[Request]) -> Request | None:
        """Returns the running request that should make way for a waiting one. No group loses its last place."""
        if not self._places or request.spec.group in self._places:
            return None
        crowd = (each for each in running if self._places[each.spec.group] > 1 and each.rank[0] >= request.rank[0])
        return max(crowd, key=self._turn, default=None)

    def _turn(self, request: Request) -> tuple[int, int, int]:
        priority, arrival = request.rank
        return priority, self._places[request.spec.group], arrival
