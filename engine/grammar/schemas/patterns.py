"""Widens a schema's pattern into ones that a grammar can enforce."""

import re

_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\\\]])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_QUANTIFIER_STARTS = ("*", "+", "?", "{")


def enforceable_patterns(pattern: str) -> list[str]:
    """Returns patterns that every match of `pattern` also matches. That is the pattern itself, if it can be enforced.

    Lookarounds and word boundaries are left out. A lookahead at the very start, as in ^(?=.*[A-Z]).{8,}$, becomes a
    pattern of its own. Of a pattern with a back reference nothing is left.
    """
    tokens = _TOKEN.findall(pattern)
    if any(_BACK_REFERENCE.fullmatch(token) for token in tokens):
        return []
    kept: list[str] = []
    lookaheads: list[str] = []
    index = 0
    while index < len(tokens):
        token = tokens[index]
        end = _end_of_group(tokens, index) if token in _LOOKAROUND else index + 1
        if end is None:  # it is broken, which the compiler will say
            return [pattern]
        if token not in (*_LOOKAROUND, *_BOUNDARIES):
            kept.append(token)
            index = end
            continue
        if tokens[end : end + 1] and tokens[end] in _QUANTIFIER_STARTS:
            return []
        inside = tokens[index + 1 : end - 1]
        if token == "(?=" and kept == ["^"] and not {*_LOOKAROUND, *_BOUNDARIES, "$", "^"} & set(inside):
            lookaheads.append(f"^(?:{''.join(inside)})")
        index = end
    return ["".join(kept), *([] if _has_outer_alternative(kept) else lookaheads)]


def _end_of_group(tokens: list[str], start: int) -> int | None:
    depth = 0
    for index in range(start, len(tokens)):
        depth += tokens[index].startswith("(") - (tokens[index] == ")")
        if depth == 0:
            return index + 1
    return None


def _has_outer_alternative(tokens: list[str]) -> bool:
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        if token == "|" and depth == 0:
            return True
    return False
