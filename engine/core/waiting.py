"""The requests that wait to be admitted."""

import bisect
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tune.engine.core.request import Request, ServiceOrder


def _length_order(request: Request) -> tuple[int, int, int]:
    return request.order.priority, len(request.tokens), request.order.arrival


@dataclass
class _GroupQueue:
    """The waiting requests of one group, or all that have none."""

    in_order: list[Request] = field(default_factory=list)
    by_length: list[Request] = field(default_factory=list)
    # A group goes to the back whenever one of its requests stops: behind this deadline and arrival.
    waits_since: tuple[float, float] = (-math.inf, 0)


class WaitingQueue:
    """The scheduler's queue, which is fair between HTTP requests.

    The answers of one HTTP request form a group. Within a priority, the groups with the fewest running requests go
    first, and a request outside any group counts as having none. Of their requests, `first` is the first in the order
    of service, and `shortest` has the fewest tokens.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._latest = ServiceOrder(0, 0.0, 0)  # of the request that arrived last
        self._queues: dict[str | None, _GroupQueue] = {}
        self._num_running = Counter[str | None]()  # by group

    @property
    def first(self) -> Request | None:
        return min((queue.in_order[0] for queue in self._queues.values()), key=self._turn, default=None)

    @property
    def shortest(self) -> Request | None:
        heads = (queue.by_length[0] for queue in self._queues.values())
        return min(heads, key=lambda each: (self._turn(each)[:2], _length_order(each)), default=None)

    def add(self, request: Request) -> None:
        self.num_tokens += len(request.tokens)
        if request.order.arrival >= self._latest.arrival:
            self._latest = request.order
        queue = self._queues.setdefault(request.submitted.group, _GroupQueue())
        bisect.insort(queue.in_order, request)
        bisect.insort(queue.by_length, request, key=_length_order)

    def remove(self, request: Request) -> None:
        self.num_tokens -= len(request.tokens)
        queue = self._queues[request.submitted.group]
        del queue.in_order[bisect.bisect_left(queue.in_order, request)]
        del queue.by_length[bisect.bisect_left(queue.by_length, _length_order(request), key=_length_order)]
        if not queue.in_order:
            del self._queues[request.submitted.group]

    def start(self, request: Request) -> None:
        """Removes a request that starts to run."""
        if group := request.submitted.group:
            self._num_running[group] += 1
        self.remove(request)

    def note_stop(self, request: Request) -> None:
        """Notes that a request which had started has finished or been preempted."""
        if group := request.submitted.group:
            self._num_running[group] -= 1
            if not self._num_running[group]:
                del self._num_running[group]
            if queue := self._queues.get(group):
                queue.waits_since = (self._latest.deadline, self._latest.arrival + 0.5)

    def crowding_out(self, request: Request, running: Sequence[Request]) -> list[Request]:
        """Returns the running requests that may have to make way for a waiting one, in the order in which they would.

        No group loses its last running request.
        """
        if not self._num_running or request.submitted.group in self._num_running:
            return []
        seen = Counter[str | None]()
        crowd = []
        for each in running:
            group = each.submitted.group
            seen[group] += 1
            if group and seen[group] > 1 and each.order.priority >= request.order.priority:
                crowd.append((each.order.priority, seen[group], each))
        return [each for *_, each in sorted(crowd, reverse=True)]

    def _turn(self, request: Request) -> tuple[int, int, tuple[float, float]]:
        priority, deadline, arrival = request.order
        group = request.submitted.group
        return priority, self._num_running[group], max((deadline, arrival), self._queues[group].waits_since)
