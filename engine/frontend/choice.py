"""One answer on its way to the caller: the only path from tokens to text, streamed or not."""

from collections.abc import Sequence
from typing import NamedTuple

from tune.engine.frontend.detokenizer import Detokenizer
from tune.engine.frontend.sampling_params import SamplingParams
from tune.engine.protocol import FinishReason, TokenScore


class Delta(NamedTuple):
    text: str
    token_ids: list[int]
    scores: list[TokenScore]  # empty unless logprobs are wanted
    offsets: list[int]  # where each token starts in the answer's whole text
    first: bool


class Choice:
    def __init__(self, index: int, params: SamplingParams, detokenizer: Detokenizer) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.scores: list[TokenScore] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self._params, self._detokenizer = params, detokenizer
        self._stops = params.stop or ()
        self._pieces: list[str] = []  # text that is final
        self._held = ""  # text that may turn out to begin a stop string
        self._taken_pieces = self._taken_tokens = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def push(self, token_ids: Sequence[int], scores: Sequence[TokenScore] | None, reason: FinishReason | None) -> None:
        """Takes in tokens, up to one that completes a stop string."""
        for index, token in enumerate(token_ids):
            self.token_ids.append(token)
            if scores:
                self.scores.append(scores[index])
            self._append(self._detokenizer.push(token))
            if self.finish_reason:
                return
        if reason:
            self.finish_reason = reason
            if reason == "stop" and self.token_ids[-1] in (self._params.stop_token_ids or ()):
                self.stop_reason = self.token_ids[-1]
            self._append(self._detokenizer.flush())
            self._pieces.append(self._held)

    def take_delta(self) -> Delta | None:
        """Returns what has been added since the last call. Every token adds a piece, and so does the end."""
        piece, token = self._taken_pieces, self._taken_tokens
        if piece == len(self._pieces):
            return None
        self._taken_pieces, self._taken_tokens = len(self._pieces), len(self.token_ids)
        text, offsets = "".join(self._pieces[piece:]), self._detokenizer.offsets[token:]
        return Delta(text, self.token_ids[token:], self.scores[token:], offsets, first=piece == 0)

    def _append(self, new: str) -> None:
        if not self._stops:
            self._pieces.append(new)
            return
        text, old = self._held + new, len(self._held)
        # Of several matches the one that ends first counts, as it would if text came a character at a time.
        stops = self._stops if len(self.token_ids) > self._params.min_tokens else ()
        matches = [(at + len(s), at, s) for s in stops if (at := text.find(s, max(0, old - len(s) + 1))) >= 0]
        if matches:
            end, start, self.stop_reason = min(matches)
            cut = end if self._params.include_stop_str_in_output else start
            self.finish_reason, self._held = "stop", ""
        else:
            cut = min(start_of_prefix(text, stop) for stop in self._stops)
            self._held = text[cut:]
        self._pieces.append(text[:cut])


def start_of_prefix(text: str, marker: str) -> int:
    """Returns where the longest end of `text` starts that could grow into `marker`, or else its length."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
