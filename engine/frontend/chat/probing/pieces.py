"""Compares renderings of a template by their pieces, so that no tag or word is cut in two."""

import itertools

from tune.engine.frontend.chat.formats.syntax import pieces_of


def common_start(first: str, second: str) -> str:
    return "".join(_equal_run(pieces_of(first), pieces_of(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_equal_run(pieces_of(first)[::-1], pieces_of(second)[::-1])))


def after_common_start(text: str, other: str) -> str:
    """Returns what `text` has after the start that it shares with `other`. Whitespace need not be alike."""
    own = pieces_of(text)
    shared = len(_equal_run(_words(own), _words(pieces_of(other))))
    places = [index + 1 for index, piece in enumerate(own) if not piece.isspace()]
    rest = "".join(own[places[shared - 1] if shared else 0 :])
    return rest.removeprefix(other.removeprefix(other.rstrip()))


def _words(pieces: list[str]) -> list[str]:
    return [piece for piece in pieces if not piece.isspace()]


def _equal_run(first: list[str], second: list[str]) -> list[str]:
    return [one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
