"""One request's output on its way to the caller: the only path from tokens to text, streamed or not."""

from dataclasses import dataclass

from tune.engine.frontend.detokenizer import Detokenizer
from tune.engine.frontend.sampling_params import SamplingParams
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.protocol import FinishReason, NewRequest, NewTokens


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token or string; None for EOS


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


class Generation:
    def __init__(self, request: NewRequest, prompt: str | None, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.num_cached_tokens = 0
        self._prompt, self._params = prompt, params
        self._stops = tuple(params.stop_strings)
        self._detokenizer = Detokenizer(tokenizer, request.prompt_token_ids, params.skip_special_tokens)
        self._stop_reason: int | str | None = None
        self._pieces: list[str] = []  # text that is final
        self._held = ""  # text that may turn out to begin a stop string
        self._taken_pieces = self._taken_tokens = 0

    def push(self, new: NewTokens) -> bool:
        """Takes in tokens from the core. Returns whether a stop string leaves the core running in vain."""
        self.num_cached_tokens = new.num_cached_tokens
        for token in new.token_ids:
            self.token_ids.append(token)
            self._append(self._detokenizer.push(token))
            if self.finish_reason:
                return new.finish_reason is None
        if new.finish_reason:
            self.finish(new.finish_reason)
        return False

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if reason == "stop" and self.token_ids[-1] in (self._params.stop_token_ids or ()):
            self._stop_reason = self.token_ids[-1]
        self._append(self._detokenizer.flush())
        self._pieces.append(self._held)

    def take_delta(self) -> CompletionOutput:
        """Returns what has been added since the last call."""
        delta = self._output_from(self._taken_pieces, self._taken_tokens)
        self._taken_pieces, self._taken_tokens = len(self._pieces), len(self.token_ids)
        return delta

    def output(self, request_id: str) -> RequestOutput:
        """Returns everything so far."""
        prompt_ids, finished = self.request.prompt_token_ids, self.finish_reason is not None
        return RequestOutput(
            request_id, self._prompt, prompt_ids, [self._output_from(0, 0)], finished, self.num_cached_tokens
        )

    def _output_from(self, piece: int, token: int) -> CompletionOutput:
        text = "".join(self._pieces[piece:])
        return CompletionOutput(0, text, self.token_ids[token:], self.finish_reason, self._stop_reason)

    def _append(self, text: str) -> None:
        text = self._held + text
        # Of several matches the one that ends first counts, as it would if text came a character at a time.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, cut, self._stop_reason = min(matches)
            self.finish_reason, self._held = "stop", ""
        else:
            cut = min((_start_of_prefix(text, stop) for stop in self._stops), default=len(text))
            self._held = text[cut:]
        self._pieces.append(text[:cut])


def _start_of_prefix(text: str, stop: str) -> int:
    """Returns where the longest end of `text` starts that `stop` begins with."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
