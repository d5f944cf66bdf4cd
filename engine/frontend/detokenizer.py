"""Turns tokens into text one at a time."""

from collections.abc import Sequence

from tune.engine.frontend.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """A token's text depends on its neighbours: a leading space may vanish, and a character may span tokens.

    So new tokens are decoded behind a few earlier ones, and the new text is what they add. The streaming
    decoder of `tokenizers` works alike, but cannot hand over what it holds back when the output ends.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], skipped: frozenset[int]) -> None:
        self._decode = tokenizer.decode
        self._skipped = skipped
        self._window = [token for token in prompt_token_ids[-_CONTEXT_TOKENS:] if token not in self._skipped]
        # The text of the window that has been given out, and the tokens that have added none yet.
        context = self._decode(self._window)
        self._given, self._pending = len(context.rstrip(_REPLACEMENT)), 0
        self._broken = len(context) - self._given  # characters at the prompt's end, which the output may complete
        self._length = 0
        self.offsets: list[int] = []  # where each token starts in the whole text

    def push(self, token_id: int) -> str:
        """Returns the whole characters that a token completes."""
        text = "" if token_id in self._skipped else self._without_prompt(self._advance(token_id))
        self._length += len(text)
        self.offsets.append(self._length - len(text.lstrip(_REPLACEMENT)))
        return text

    def flush(self) -> str:
        """Returns what is held back: U+FFFD for a character that the output ends inside."""
        return self._without_prompt(self._decode(self._window)[self._given :]) if self._pending else ""

    def _without_prompt(self, text: str) -> str:
        if self._broken and text:
            text, self._broken = text[: self._broken].lstrip(_REPLACEMENT) + text[self._broken :], 0
        return text

    def _advance(self, token_id: int) -> str:
        self._window.append(token_id)
        self._pending += 1
        text = self._decode(self._window)
        if text.endswith(_REPLACEMENT):
            whole = text.rstrip(_REPLACEMENT)[self._given :]
            self._given += len(whole)
            return whole
        new = text[self._given :]
        self._window = self._window[-self._pending :]
        self._given, self._pending = len(self._decode(self._window)), 0
        return new
