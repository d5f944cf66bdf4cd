"""Makes text from outside safe to show, in a log or on a terminal."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def escaped(text: str) -> str:
    """Writes each control character but the newline as its Python escape, so that a terminal acts on none."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
