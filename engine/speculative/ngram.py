"""N-gram speculation, also called prompt lookup: drafts from a request's own earlier text, with no model."""

from collections import defaultdict
from dataclasses import dataclass, field

from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.request import Request
from tune.engine.core.speculation import DraftRequest, Proposer

_INDEXED_PER_STEP = 1024  # tokens; a long prompt takes a few steps, and stalls none
_SURE_LENGTH = 16  # a longer match is no better a sign
_ANY_NUMBER = 1 << 30  # of drafts


@dataclass
class _Index:
    """The n-grams of one request."""

    # The position after each n-gram's latest occurrence, by its hash. A collision only makes a bad draft.
    next_after: dict[int, int] = field(default_factory=dict)
    end: int = 0  # of the positions that are indexed
    match: int = 0  # the position from which the latest offer would draft


class NgramProposer(Proposer):
    """A proposer that finds where a request's last tokens occurred before, and drafts what followed them there."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(longest, shortest - 1, -1)
        self._indexes = defaultdict[Request, _Index](_Index)

    def offer(self, request: Request) -> DraftOffer | None:
        index = self._indexes[request]
        tokens = request.tokens
        self._extend(index, tokens)
        for length in self._lengths:
            match = index.next_after.get(hash(tuple(tokens[-length:]))) if length < len(tokens) else None
            if match:
                index.match = match
                while length < min(match, _SURE_LENGTH) and tokens[match - length - 1] == tokens[-length - 1]:
                    length += 1
                # A longer match is likelier to go on. From 4 tokens, lengths within a factor of two are one kind.
                return DraftOffer(_ANY_NUMBER, kind=length if length < 4 else 1 + length.bit_length())
        return None

    def propose(self, wanted: list[DraftRequest]) -> list[list[int]]:
        drafts = []
        for request, _, count in wanted:
            start = self._indexes[request].match
            following = request.tokens[start : start + count]
            drafts.append((following * count)[:count])  # if that reaches the text's end, the text is in a loop
        return drafts

    def release(self, request: Request) -> None:
        self._indexes.pop(request, None)

    def _extend(self, index: _Index, tokens: list[int]) -> None:
        end = min(len(tokens), index.end + _INDEXED_PER_STEP)
        for length in self._lengths:
            for position in range(max(index.end, length), end):
                index.next_after[hash(tuple(tokens[position - length : position]))] = position
        index.end = end
