"""A request inside the core."""

import hashlib
from array import array

from tune.engine.core.logits_processor import LogitsProcessor
from tune.engine.protocol import Adapter, ChunkResult, FinishReason, NewRequest, NewTokens, PackedScores


class Request:
    """Its tokens are known, then scheduled, then computed. The scheduler closes the gaps.

    tokens   t t t t t t t t t ?     ? is awaited: a step in flight draws it, and the next may already run it
             |-computed-|
             |----scheduled---|      the difference is in flight
    """

    def __init__(self, spec: NewRequest, rank: tuple[int, int], steering: LogitsProcessor | None = None) -> None:
        self.spec = spec
        self.steering = steering
        self.rank = rank  # the lowest is served first and preempted last
        self.tokens = list(spec.prompt_token_ids)
        self.finish_reason: FinishReason | None = None
        self.num_cached_tokens: int | None = None  # the prefix hit at its first admission
        self._block_hashes: list[bytes] = []
        # If asked for, these are gathered until the first output takes them along.
        wants_scores = spec.sampling.prompt_logprobs is not None and not spec.output_token_ids
        self.prompt_scores = PackedScores() if wants_scores else None
        self.needs_every_state = False  # for its embedding
        self.short_rope_len = 0  # while it takes LongRoPE's short factors: the most tokens that can run so
        # While it runs:
        self.row: int | None = None
        self.block_ids: list[int] = []
        self.num_sent_blocks = 0
        self.num_gone_blocks = 0  # of each sliding group
        self.adapter: tuple[int, Adapter] | None = None  # with its slot
        self.num_scheduled = 0
        self.num_computed = 0
        self.num_awaited = 0
        self.loading: int | None = None  # the transfer that it waits for
        self.num_saved_blocks = 0
        if spec.output_token_ids:
            self.commit(spec.output_token_ids)
        self._most_runnable = max(len(self.tokens), len(spec.prompt_token_ids) + spec.max_tokens - 1)

    def __lt__(self, other: "Request") -> bool:
        return self.rank < other.rank

    @property
    def in_flight(self) -> bool:
        return self.num_scheduled > self.num_computed

    @property
    def num_unscheduled(self) -> int:
        """Counts an awaited token too, unless it is sure to be the last."""
        return min(len(self.tokens) + self.num_awaited, self._most_runnable) - self.num_scheduled

    @property
    def num_left(self) -> int:
        """How many more tokens it may produce."""
        return len(self.spec.prompt_token_ids) + self.spec.max_tokens - len(self.tokens)

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the cache: not the last, nor any other whose logits are still needed."""
        if self.needs_every_state:
            return 0
        return len(self.tokens) - 1 if self.prompt_scores is None else len(self.prompt_scores)

    @property
    def has_outgrown_its_rope(self) -> bool:
        return 0 < self.short_rope_len < len(self.tokens)

    def take_long_rope(self) -> None:
        """All its keys change, so it must hold no blocks."""
        self.short_rope_len = self.num_saved_blocks = 0
        self._block_hashes = []

    def commit(self, token_ids: list[int]) -> list[int]:
        """Appends tokens until one ends the request, and returns those it took. Nothing else appends."""
        spec, steering, before = self.spec, self.steering, len(self.tokens)
        limit = len(spec.prompt_token_ids) + spec.max_tokens
        for token in token_ids[: limit - before]:
            if token < 0:
                self.finish_reason = "error"
                break
            self.tokens.append(token)
            if steering:
                steering.advance(token)
            if token in spec.stop_token_ids or (steering and steering.done):
                self.finish_reason = "stop"
                break
        if len(self.tokens) == limit:
            self.finish_reason = self.finish_reason or "length"
        return self.tokens[before:]

    def output(self, result: ChunkResult, accepted: int) -> NewTokens:
        """Commits the accepted drafts and the draw after them, and returns what the frontend is told."""
        taken = self.commit(result.token_ids[: accepted + 1])
        new = NewTokens(self.spec.request_id, taken, self.finish_reason, self.num_cached_tokens or 0)
        new.scores = result.scores and result.scores[: len(taken)]
        new.prompt_scores, self.prompt_scores = self.prompt_scores, None
        if self.finish_reason == "error" and self.steering:
            new.error = self.steering.error or "the request's constraints together allow no next token"
        return new

    def end_with(self, result: ChunkResult) -> NewTokens:
        """For an embedding or an error."""
        self.finish_reason = "error" if result.error else "stop"
        cached = self.num_cached_tokens or 0
        return NewTokens(
            self.spec.request_id, [], self.finish_reason, cached, fault=result.error, embedding=result.embedding
        )

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Identifies a full block by its tokens, all tokens before it, the cache salt, the adapter and the rope."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else self._root_hash()
            start = len(hashes) * block_size
            hashes.append(
                hashlib.sha256(parent + array("i", self.tokens[start : start + block_size]).tobytes()).digest()
            )
        return hashes[index]

    def _root_hash(self) -> bytes:
        space = f"short rope {self.spec.cache_space}" if self.short_rope_len else self.spec.cache_space
        return hashlib.sha256(space.encode()).digest()
