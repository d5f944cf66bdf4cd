"""Chooses a replica for each request. It has no socket or clock, so a simulation can drive it."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tune.engine.protocol import EngineLoad

_WAITING_WEIGHT = 4  # in a replica's score, a waiting request counts as so many running ones
_PIECE_TOKENS = 64  # prefixes are compared in pieces of this size
_MOST_PIECES = 1 << 18  # that it remembers for a replica; recurrent states may stand for any number of tokens
# Requests go where their prompt is cached, unless that replica is much busier. Its score may exceed the lowest by
# share of the prompt cached × (_PREFIX_SCORE + _PREFIX_SHARE × lowest score).
_PREFIX_SCORE = 8
_PREFIX_SHARE = 0.25


@dataclass(kw_only=True)
class _ReplicaState:
    """The router's view of one replica: its load, and the prefixes that it probably has cached."""

    capacity: int  # in pieces
    caches_keys: bool  # or else only recurrent states, which serve a prefix only if a prompt ended there
    load: EngineLoad = field(default_factory=EngineLoad)
    serial: int = -1  # of that load
    sent: int = 0  # requests from this router
    taken: int = 0  # how many of them it has received
    pieces: OrderedDict[int, None] = field(default_factory=OrderedDict)  # those sent to it, the latest last

    @property
    def score(self) -> int:
        """How busy it is. Requests that are still on their way count as waiting."""
        return _WAITING_WEIGHT * (self.load.waiting + self.sent - self.taken) + self.load.running

    def num_cached_pieces(self, pieces: Sequence[int]) -> int:
        """Returns how many of the leading pieces it has cached."""
        return next((count for count, piece in enumerate(pieces) if piece not in self.pieces), len(pieces))

    def remember(self, pieces: Sequence[int]) -> None:
        for piece in reversed(pieces):  # a prompt's end is forgotten first, as in the block pool
            self.pieces[piece] = None
            self.pieces.move_to_end(piece)
        for _ in range(len(self.pieces) - self.capacity):
            self.pieces.popitem(last=False)


class Router:
    """A load balancer that prefers the replica with a request's prefix in its cache.

    What a cache holds is guessed from what this router has sent there.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.follows_prefixes = True
        self._replicas: dict[str, _ReplicaState] = {}
        self._random = random.Random(seed)  # or all frontends would break a tie alike

    def add(self, name: str, cache_tokens: int, caches_keys: bool = True) -> None:
        capacity = min(cache_tokens // _PIECE_TOKENS, _MOST_PIECES)
        self._replicas[name] = _ReplicaState(capacity=capacity, caches_keys=caches_keys)

    def remove(self, name: str) -> None:
        del self._replicas[name]

    def load_of(self, name: str) -> EngineLoad:
        return self._replicas[name].load

    def report(self, name: str, load: EngineLoad, serial: int, taken: int = 0) -> None:
        """Records a replica's load, unless a later one is known. It has received `taken` of our requests."""
        replica = self._replicas[name]
        replica.taken = max(replica.taken, taken)
        if serial > replica.serial:
            replica.load = load
            replica.serial = serial

    def forget_prefixes(self) -> None:
        for replica in self._replicas.values():
            replica.pieces.clear()

    def choose(
        self,
        decoders: Sequence[str],
        tokens: Sequence[int],
        salt: str | None = None,
        prefillers: Sequence[str] = (),
        min_prefill_tokens: int = 0,
    ) -> str:
        """Returns a replica for a prompt, and counts the request as sent.

        That is a prefill replica if the best decode replica would have to compute `min_prefill_tokens` or more.
        """
        pieces = _pieces(tokens, salt) if self.follows_prefixes and len(self._replicas) > 1 else []
        name = self._best(decoders, pieces, len(tokens))
        if prefillers:
            decoder = self._replicas[name]
            cached_tokens = _PIECE_TOKENS * decoder.num_cached_pieces(pieces) if decoder.caches_keys else 0
            if len(tokens) - cached_tokens >= min_prefill_tokens:
                name = self._best(prefillers, pieces, len(tokens))
        self._replicas[name].sent += 1
        self._replicas[name].remember(pieces)
        return name

    def _best(self, names: Sequence[str], pieces: Sequence[int], num_tokens: int) -> str:
        lowest_score = min(self._replicas[name].score for name in names)
        score_per_cached_token = (_PREFIX_SCORE + _PREFIX_SHARE * lowest_score) / num_tokens

        def cost(name: str) -> tuple[float, float]:
            replica = self._replicas[name]
            discount = score_per_cached_token * _PIECE_TOKENS * replica.num_cached_pieces(pieces)
            tie_breaker = self._random.random()
            return replica.score - discount, tie_breaker

        return min(names, key=cost)


def _pieces(tokens: Sequence[int], salt: str | None) -> list[int]:
    """Returns for each whole piece a hash of all tokens up to its end. A collision costs only a cache hit."""
    pieces = []
    chain = hash(salt or 0)
    for end in range(_PIECE_TOKENS, len(tokens) + 1, _PIECE_TOKENS):
        chain = hash((chain, *tokens[end - _PIECE_TOKENS : end]))
        pieces.append(chain)
    return pieces
