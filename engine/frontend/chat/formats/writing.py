"""Writes calls in a format, for a template that would drop them."""

import json
from collections.abc import Sequence
from typing import Any

from tune.engine.frontend.chat.formats.syntax import (
    ID,
    INDEX,
    KEY,
    NAME,
    Arguments,
    CallSyntax,
    LiteralArguments,
    TaggedArguments,
)
from tune.engine.grammar.schemas.inspection import json_type_of


def write_calls(syntax: CallSyntax, calls: Sequence[tuple[str, Any]]) -> str:
    """Returns the text of some calls, each given as its function's name and its arguments."""
    written = []
    for index, (name, arguments) in enumerate(calls):
        head, tail = (
            text.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)
            for text in (syntax.head, syntax.tail)
        )
        written.append(head + _write_arguments(syntax.arguments, arguments) + tail)
    return syntax.opening + syntax.separator.join(written) + syntax.closing


def _write_arguments(syntax: Arguments, arguments: Any) -> str:
    if isinstance(syntax, TaggedArguments) and isinstance(arguments, dict):
        return syntax.separator.join(_tagged(syntax, key, value) for key, value in arguments.items())
    if isinstance(syntax, LiteralArguments) and isinstance(arguments, dict):
        pairs = (syntax.key.replace(KEY, key) + write_literal(syntax, value) for key, value in arguments.items())
        return syntax.separator.join(pairs)
    return write_json(arguments)


def _tagged(syntax: TaggedArguments, key: str, value: Any) -> str:
    marks = next(each for each in syntax.values if json_type_of(value) in each.types)
    text = value if isinstance(value, str) else write_json(value)
    return marks.open.replace(KEY, key) + text + marks.close.replace(KEY, key)


def write_literal(syntax: LiteralArguments, value: Any) -> str:
    if syntax.is_python:
        return write_json(value)
    if isinstance(value, str):
        return syntax.quote + value + syntax.quote
    if isinstance(value, list):
        return "[" + ",".join(write_literal(syntax, each) for each in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_literal(syntax, each)}" for key, each in value.items()) + "}"
    return write_json(value)


def write_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
