"""One output of a request. This is the only path from tokens to text, streamed or not."""

import bisect
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.text.detokenizer import Detokenizer
from tune.engine.frontend.text.stop_strings import START, StopStrings
from tune.engine.protocol import FinishReason, PackedScores, TokenScore


@dataclass(kw_only=True, slots=True)
class ChoiceDelta:
    """What a choice has gained since it was last read."""

    text: str
    token_ids: Sequence[int]
    scores: PackedScores  # empty unless logprobs are wanted
    offsets: Sequence[int]  # where each token starts in the choice's whole text
    first: bool  # of its choice's deltas


class Choice:
    """One of a prompt's `n` outputs: its tokens, its text, and the search for stop strings in that text.

    It takes 16 bytes for a token, since a request may have millions. Its pieces of text are references to strings that
    the tokenizer has cached.
    """

    def __init__(self, index: int, params: SamplingParams, detokenizer: Detokenizer, stops: StopStrings) -> None:
        self.index = index
        self.token_ids = array("i")
        self.scores = PackedScores()
        self.cumulative_logprob = 0.0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self._params = params
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_state = START
        self._pieces: list[str] = []  # every token adds one, and so does the end
        self._length = 0  # of all pieces
        self._final_length = 0  # the rest is a stop string, or may turn out to begin one
        # What earlier deltas have covered:
        self._taken_pieces = self._taken_tokens = self._taken_length = 0
        self._held = ""  # the text of those pieces that was not yet final

    @property
    def text(self) -> str:
        return "".join(self._pieces)[: self._final_length]

    def num_tokens_before(self, offset: int) -> int:
        """Returns how many tokens begin before a place in the text."""
        return bisect.bisect_left(self._detokenizer.offsets, offset)

    def push(self, token_ids: Sequence[int], scores: Sequence[TokenScore] | None, reason: FinishReason | None) -> None:
        """Takes in tokens, up to one that completes a stop string."""
        for index, token in enumerate(token_ids):
            self.token_ids.append(token)
            if scores:
                self.scores.append(scores[index])
                self.cumulative_logprob += scores[index].logprob
            self._append(self._detokenizer.push(token))
            if self.finish_reason:
                return
        if reason:
            if reason == "stop" and self.token_ids[-1] in (self._params.stop_token_ids or ()):
                self.stop_reason = self.token_ids[-1]
            self._append(self._detokenizer.flush())
            if not self.finish_reason:
                self.finish_reason = reason
                self._final_length = self._length

    def take_delta(self) -> ChoiceDelta | None:
        """Returns what has been added since the last call."""
        piece = self._taken_pieces
        token = self._taken_tokens
        if piece == len(self._pieces):
            return None
        untaken = self._held + "".join(self._pieces[piece:])
        count = self._final_length - self._taken_length
        self._held = untaken[count:]
        self._taken_pieces = len(self._pieces)
        self._taken_tokens = len(self.token_ids)
        self._taken_length = self._final_length
        return ChoiceDelta(
            text=untaken[:count],
            token_ids=self.token_ids[token:],
            scores=self.scores.since(token),
            offsets=self._detokenizer.offsets[token:],
            first=piece == 0,
        )

    def _append(self, new: str) -> None:
        start = self._length
        self._pieces.append(new)
        self._length += len(new)
        self._stop_state, found = self._stops.scan(self._stop_state, new)
        if found and len(self.token_ids) > self._params.min_tokens:
            end, stop = found
            self.finish_reason = "stop"
            self.stop_reason = stop
            self._final_length = start + end - (0 if self._params.include_stop_str_in_output else len(stop))
        else:
            self._final_length = self._length - self._stops.held_length(self._stop_state)
