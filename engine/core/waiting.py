"""The requests that wait to be admitted."""

import bisect

from tune.engine.core.request import Request


def _length_order(request: Request) -> tuple[int, int, int]:
    priority, arrival = request.rank
    return priority, len(request.tokens), arrival


class WaitingQueue:
    """Keeps them in two orders: by rank, and within each priority by length."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self._by_rank: list[Request] = []
        self._by_length: list[Request] = []

    @property
    def first(self) -> Request | None:
        return self._by_rank[0] if self._by_rank else None

    @property
    def shortest(self) -> Request | None:
        return self._by_length[0] if self._by_length else None

    def add(self, request: Request) -> None:
        self.num_tokens += len(request.tokens)
        bisect.insort(self._by_rank, request)
        bisect.insort(self._by_length, request, key=_length_order)

    def remove(self, request: Request) -> None:
        self.num_tokens -= len(request.tokens)
        del self._by_rank[bisect.bisect_left(self._by_rank, request)]
        del self._by_length[bisect.bisect_left(self._by_length, _length_order(request), key=_length_order)]
