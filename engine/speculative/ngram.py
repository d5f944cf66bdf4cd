"""Drafts what followed the last time that a request's latest tokens occurred."""

from collections import defaultdict
from dataclasses import dataclass, field

from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.request import Request
from tune.engine.core.speculation import DraftRequest, Proposer

_INDEXED_PER_STEP = 1024  # tokens; a long prompt takes a few steps, and stalls none
_SURE_LENGTH = 16  # a longer match is no better a sign
_ANY_NUMBER = 1 << 30


@dataclass
class _Index:
    # The position after each n-gram's latest occurrence, by its hash. A collision only makes a bad draft.
    next_after: dict[int, int] = field(default_factory=dict)
    end: int = 0  # of the positions that are indexed
    match: int = 0


class NgramProposer(Proposer):
    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(longest, shortest - 1, -1)
        self._indexes = defaultdict[Request, _Index](_Index)

    def offer(self, request: Request) -> DraftOffer | None:
        index, tokens = self._indexes[request], request.tokens
        end = min(len(tokens), index.end + _INDEXED_PER_STEP)
        for length in self._lengths:
            for position in range(max(index.end, length), end):
                index.next_after[hash(tuple(tokens[position - length : position]))] = position
        index.end = end
        for length in self._lengths:
            if length < len(tokens) and (match := index.next_after.get(hash(tuple(tokens[-length:])))):
                index.match = match
                while length < min(match, _SURE_LENGTH) and tokens[match - length - 1] == tokens[-length - 1]:
                    length += 1
                return DraftOffer(_ANY_NUMBER, kind=length if length < 4 else 1 + length.bit_length())
        return None

    def propose(self, wanted: list[DraftRequest]) -> list[list[int]]:
        """Text that runs into the present repeats."""
        starts = (self._indexes[each.request].match for each in wanted)
        return [(request.tokens[at : at + n] * n)[:n] for (request, _, n), at in zip(wanted, starts, strict=True)]

    def release(self, request: Request) -> None:
        self._indexes.pop(request, None)
