"""Reads a tool format from the `response_template` that a checkpoint declares for transformers' parser.

That parser does not stream arguments, and gives no grammar. So the declaration only suggests formats, and the parser
confirms one, by reading a call that was written in it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tune.engine.frontend.chat.formats.known import KNOWN_FORMATS
from tune.engine.frontend.chat.formats.syntax import (
    KEY,
    NAME,
    THINK_TAGS,
    CallSyntax,
    Marks,
    TaggedArguments,
    TaggedValue,
    ToolFormat,
)
from tune.engine.frontend.chat.formats.writing import write_calls
from tune.engine.frontend.chat.probing.probe import KEYS, NAMES, VALUES
from tune.engine.protocol import Json

_VALUE = "$VALUE"
_GROUP = re.compile(r"\(\?P?<(\w+)>(?:\\.|\[(?:\\.|[^\\\]])*\]|[^\\\[()])*\)")
_SLOT_OF_GROUP = {"name": NAME, "key": KEY, "value": _VALUE}
_CALL = (NAMES[0], {KEYS[0]: VALUES[0]})


def declared_format(response_template: Any) -> ToolFormat | None:
    fields = _fields_of(response_template)
    if not isinstance(fields.get("tool_calls"), dict):
        return None
    own = (ToolFormat(name="declared", calls=(each,)) for each in _suggested_by(fields["tool_calls"]))
    for candidate in (*KNOWN_FORMATS.values(), *own):
        if confirmed := tuple(each for each in candidate.calls if _is_parsed(each, response_template)):
            return replace(candidate, calls=confirmed, reasoning=declared_reasoning(response_template) or THINK_TAGS)
    return None


def declared_reasoning(response_template: Any) -> Marks | None:
    fields = _fields_of(response_template)
    for name in ("reasoning_content", "reasoning", "thinking"):
        if isinstance(field := fields.get(name), dict):
            marks = Marks(_example_of(field, "open"), _example_of(field, "close"))
            return marks if marks.open.strip() and marks.close.strip() else None
    return None


def _fields_of(response_template: Any) -> Json:
    fields = response_template.get("fields") if isinstance(response_template, dict) else None
    return fields if isinstance(fields, dict) else {}


def _suggested_by(field: Json) -> Iterator[CallSyntax]:
    opening = _example_of(field, "open")
    close = _example_of(field, "close")
    if NAME in opening:
        yield CallSyntax(head=opening, tail=close)
        settings = field.get("content_args")
        before, value, after = _example_of(settings if isinstance(settings, dict) else {}, "tag").partition(_VALUE)
        if value and KEY in before and after.strip():
            yield CallSyntax(head=opening, arguments=TaggedArguments((TaggedValue(before, after),)), tail=close)
        return
    for key in ("arguments", "parameters"):
        head = f'{{"name": "{NAME}", "{key}": '
        yield CallSyntax(head=opening + head, tail="}" + close)
        yield CallSyntax(opening=opening + "[", head=head, tail="}", separator=", ", closing="]" + close)


def _example_of(field: Json, key: str) -> str:
    """Returns a field's literal mark, or the plainest text that its pattern may match."""
    given = field.get(key)
    if given:
        return str(given[0] if isinstance(given, list) else given)
    text = _GROUP.sub(lambda found: _SLOT_OF_GROUP.get(found[1], ""), str(field.get(f"{key}_pattern", "")))
    text = re.sub(r"\\s[*?]|\\n\?", "", text).replace(r"\s+", " ").replace(r"\n", "\n")
    return re.sub(r"\\(.)", r"\1", text)


def _is_parsed(syntax: CallSyntax, response_template: Json) -> bool:
    from transformers.utils.chat_parsing import parse_response

    try:
        (parsed,) = parse_response(write_calls(syntax, [_CALL]), response_template, prefix="")["tool_calls"]
        function = parsed.get("function", parsed)
        return bool((function["name"], function.get("arguments", function.get("parameters"))) == _CALL)
    except Exception:  # it raises all kinds for text in another format
        return False
