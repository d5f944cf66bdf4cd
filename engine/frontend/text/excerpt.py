"""Finds the part of a long text that is worth tokenizing.

A tokenizer takes hundreds of bytes for each token while it works, so a text that is to be cut or refused must not be
given to it whole.
"""

from collections.abc import Callable

_PIECE_CHARACTERS_PER_TOKEN = 8
_MIN_PIECE_CHARACTERS = 1 << 10
_MAX_PIECE_CHARACTERS = 1 << 15
# Tokens beside a cut may differ from those of the whole text. So the excerpt reaches past what is needed, and each
# piece is counted a little short.
_SPARE_TOKENS = 64
_DOUBTFUL_TOKENS_PER_PIECE = 4


def excerpt(text: str, num_tokens: int, count_tokens: Callable[[str], int], *, from_end: bool = False) -> str:
    """Returns a beginning or an end of `text` that has more than `num_tokens` tokens, or else all of it."""
    size = min(max(num_tokens * _PIECE_CHARACTERS_PER_TOKEN, _MIN_PIECE_CHARACTERS), _MAX_PIECE_CHARACTERS)
    if len(text) <= size or (len(text) <= num_tokens and len(text.encode()) <= num_tokens):
        return text
    taken = counted = 0
    while counted <= num_tokens + _SPARE_TOKENS and taken < len(text):
        piece = _piece_before(text, len(text) - taken, size) if from_end else _piece_after(text, taken, size)
        counted += max(count_tokens(piece) - _DOUBTFUL_TOKENS_PER_PIECE, 0)
        taken += len(piece)
    return text[-taken:] if from_end else text[:taken]


def _piece_after(text: str, start: int, size: int) -> str:
    """Returns the piece from `start` on. It ends before a space where it can, since tokenizers split there."""
    end = text.find(" ", start + size, start + 2 * size)
    return text[start : end if end >= 0 else start + size]


def _piece_before(text: str, end: int, size: int) -> str:
    latest = max(end - size, 0)
    start = text.rfind(" ", max(latest - size, 0), latest)
    return text[start if start >= 0 else latest : end]
