"""A request inside the core."""

import hashlib
from array import array

from tune.engine.protocol import FinishReason, NewRequest


class Request:
    """Its tokens are known, then scheduled, then computed. The scheduler closes the gaps.

    tokens   t t t t t t t t t t
             |-computed-|
             |----scheduled---|      the difference is in flight
    """

    def __init__(self, spec: NewRequest, rank: tuple[int, int]) -> None:
        self.spec = spec
        self.rank = rank  # the lowest is served first and preempted last
        self.tokens = list(spec.prompt_token_ids)
        self.finish_reason: FinishReason | None = None
        self.num_cached_tokens: int | None = None  # the prefix hit at its first admission
        self._block_hashes: list[bytes] = []
        # While it runs:
        self.row: int | None = None
        self.block_ids: list[int] = []
        self.num_sent_blocks = 0
        self.num_scheduled = 0
        self.num_computed = 0

    def __lt__(self, other: "Request") -> bool:
        return self.rank < other.rank

    @property
    def in_flight(self) -> bool:
        return self.num_scheduled > self.num_computed

    def commit(self, token_ids: list[int]) -> list[int]:
        """Appends tokens until one ends the request, and returns those it took. Nothing else appends."""
        spec = self.spec
        for count, token in enumerate(token_ids, 1):
            self.tokens.append(token)
            if token in spec.stop_token_ids:
                self.finish_reason = "stop"
            elif len(self.tokens) - len(spec.prompt_token_ids) >= spec.max_tokens:
                self.finish_reason = "length"
            if self.finish_reason:
                return token_ids[:count]
        return token_ids

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Identifies a full block by its tokens, all tokens before it, and the cache salt."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else hashlib.sha256(b"salt:" + (self.spec.cache_salt or "").encode()).digest()
            start = len(hashes) * block_size
            hashes.append(
                hashlib.sha256(parent + array("i", self.tokens[start : start + block_size]).tobytes()).digest()
            )
        return hashes[index]
