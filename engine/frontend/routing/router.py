"""Chooses a replica for each request. It has no socket or clock, so a simulation can drive it."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tune.engine.protocol import EngineLoad

_WAITING_WEIGHT = 4
_PIECE_TOKENS = 64  # in which prefixes are compared
# A replica that holds all of a prompt may be busier than the idlest by so much, plus this share of that one's score.
_PREFIX_SCORE, _PREFIX_SHARE = 8, 0.25


@dataclass
class _Replica:
    capacity: int  # in pieces
    load: EngineLoad = field(default_factory=EngineLoad)
    serial: int = -1
    sent: int = 0
    taken: int = 0
    pieces: OrderedDict[int, None] = field(default_factory=OrderedDict)  # those sent to it, the latest last

    @property
    def score(self) -> int:
        return _WAITING_WEIGHT * (self.load.waiting + self.sent - self.taken) + self.load.running

    def holds(self, pieces: Sequence[int]) -> int:
        return next((count for count, piece in enumerate(pieces) if piece not in self.pieces), len(pieces))

    def remember(self, pieces: Sequence[int]) -> None:
        for piece in reversed(pieces):  # a prompt's end is forgotten first, as in the block pool
            self.pieces[piece] = None
            self.pieces.move_to_end(piece)
        for _ in range(len(self.pieces) - self.capacity):
            self.pieces.popitem(last=False)


class Router:
    """What a replica's cache holds is guessed from what this router has sent there."""

    def __init__(self, seed: int | None = None) -> None:
        self.follows_prefixes = True
        self._replicas: dict[str, _Replica] = {}
        self._random = random.Random(seed)  # or all frontends would break a tie alike

    def add(self, name: str, cache_tokens: int) -> None:
        self._replicas[name] = _Replica(cache_tokens // _PIECE_TOKENS)

    def remove(self, name: str) -> None:
        del self._replicas[name]

    def load_of(self, name: str) -> EngineLoad:
        return self._replicas[name].load

    def report(self, name: str, load: EngineLoad, serial: int, taken: int = 0) -> None:
        """`taken` is how many requests the replica has had from this router; the rest count as waiting."""
        replica = self._replicas[name]
        replica.taken = max(replica.taken, taken)
        if serial > replica.serial:
            replica.load, replica.serial = load, serial

    def forget_prefixes(self) -> None:
        for replica in self._replicas.values():
            replica.pieces.clear()

    def choose(
        self,
        decoders: Sequence[str],
        tokens: Sequence[int],
        salt: str | None = None,
        prefillers: Sequence[str] = (),
        least: int = 0,
    ) -> str:
        """Counts the request as sent. It goes to a prefiller if the best decoder would compute `least` tokens."""
        pieces = _pieces(tokens, salt) if self.follows_prefixes and len(self._replicas) > 1 else []
        name = self._best(decoders, pieces, len(tokens))
        if prefillers and len(tokens) - _PIECE_TOKENS * self._replicas[name].holds(pieces) >= least:
            name = self._best(prefillers, pieces, len(tokens))
        self._replicas[name].sent += 1
        self._replicas[name].remember(pieces)
        return name

    def _best(self, names: Sequence[str], pieces: Sequence[int], num_tokens: int) -> str:
        worth = (_PREFIX_SCORE + _PREFIX_SHARE * min(self._replicas[name].score for name in names)) / num_tokens

        def cost(name: str) -> tuple[float, float]:
            replica = self._replicas[name]
            return replica.score - worth * _PIECE_TOKENS * replica.holds(pieces), self._random.random()

        return min(names, key=cost)


def _pieces(tokens: Sequence[int], salt: str | None) -> list[int]:
    """Each is a hash of all tokens up to its end. A collision costs only a cache hit."""
    pieces, chain = [], hash(salt or 0)
    for end in range(_PIECE_TOKENS, len(tokens) + 1, _PIECE_TOKENS):
        pieces.append(chain := hash((chain, *tokens[end - _PIECE_TOKENS : end])))
    return pieces
