"""Turns tokens into text one at a time, each in constant time."""

import codecs
import itertools
from array import array
from collections.abc import Sequence

from tune.engine.frontend.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """An incremental detokenizer. Each token stands for some bytes, and the text is those bytes as UTF-8.

    A character may span tokens, so its first bytes are held back. Some tokenizers drop the space at the start of a
    text, so the very first token is decoded by itself.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], skipped: frozenset[int]) -> None:
        self.offsets = array("i")  # where each token starts in the whole text
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._length = 0
        self._utf8 = _Utf8Decoder(errors="replace")

        context = [token for token in prompt_token_ids[-_MAX_CHARACTER_BYTES:] if token not in skipped]
        self._utf8.decode(bytes(itertools.chain.from_iterable(map(tokenizer.token_bytes, context))))
        self._is_at_start = not context
        self._holds_prompt_bytes = self._holds_bytes  # the prompt ends inside a character

    def push(self, token_id: int) -> str:
        """Returns the whole characters that a token completes."""
        start = self._length
        text = ""
        if token_id not in self._skipped:
            raw = self._bytes_of(token_id)
            if raw and self._holds_bytes and not _continues_character(raw[0]):
                text = self.flush()
                start += len(text)
            text += self._decode(raw)
        self.offsets.append(start)
        self._length += len(text)
        return text

    def flush(self) -> str:
        """Returns what is held back: U+FFFD for a character that the output ends inside."""
        return self._without_prompt(self._utf8.decode(b"", final=True))

    @property
    def _holds_bytes(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def _bytes_of(self, token_id: int) -> bytes:
        raw = self._tokenizer.token_bytes(token_id)
        if self._is_at_start:
            self._is_at_start = False
            if raw.startswith(b" ") and not self._tokenizer.decode([token_id]).startswith(" "):
                return raw[1:]
        return raw

    def _decode(self, raw: bytes) -> str:
        if not self._holds_bytes:
            text = self._tokenizer.whole_characters(raw)  # a cached string, which all choices share
            if text is not None:
                return text
        return self._without_prompt(self._utf8.decode(raw))

    def _without_prompt(self, text: str) -> str:
        """Drops the U+FFFD for a character that the prompt began and the output did not complete."""
        if self._holds_prompt_bytes and text:
            self._holds_prompt_bytes = False
            return text.removeprefix(_REPLACEMENT)
        return text


def _continues_character(byte: int) -> bool:
    return byte >> 6 == 0b10
