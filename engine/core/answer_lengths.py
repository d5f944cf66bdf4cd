"""Guesses how long an answer will be, from those that have ended."""

import bisect
from collections import deque

from tune.engine.core.request import Request

_NUM_REMEMBERED = 512


class AnswerLengths:
    """The lengths of the latest answers. A chat's max_tokens is far above its answer, and so serves only as a cap."""

    def __init__(self) -> None:
        self._latest = deque[int]()
        self._sorted: list[int] = []
        self._total = 0

    @property
    def mean(self) -> float:
        return self._total / len(self._latest) if self._latest else 1.0

    def add(self, length: int) -> None:
        if len(self._latest) == _NUM_REMEMBERED:
            oldest = self._latest.popleft()
            del self._sorted[bisect.bisect_left(self._sorted, oldest)]
            self._total -= oldest
        self._latest.append(length)
        bisect.insort(self._sorted, length)
        self._total += length

    def tokens_left(self, request: Request, quantile: float) -> int:
        """Returns a quantile of what was still to come, of the answers that were longer than this one is now."""
        produced = request.num_produced
        first_longer = bisect.bisect_right(self._sorted, produced)
        num_longer = len(self._sorted) - first_longer
        left = self._sorted[first_longer + int(quantile * num_longer)] - produced if num_longer else 1
        # A load generator's request has no end token, and its max_tokens is its length. Going by that would make a
        # benchmark look better than the traffic that it stands for.
        return min(left, max(request.num_left, 1)) if request.submitted.stop_token_ids else left
