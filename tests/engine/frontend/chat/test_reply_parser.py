"""Reasoning, content and tool calls come out the same wherever the text is cut."""

import random

import pytest

from tune.engine.frontend.chat.reply_parser import ReplyParser
from tune.engine.frontend.chat.template import ReplyFormat

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "}\\"{", "n": 12}}\n</tool_call>'
ARGUMENTS = '{"a": "}\\"{", "n": 12}'


def parser_for(names=("f", "g"), in_reasoning=False, one_call=False):
    reply = ReplyFormat(
        in_reasoning=in_reasoning,
        may_think=True,
        tagged_calls=True,
        function_names=frozenset(names),
        one_call=one_call,
        knows_tools=True,
        marker_ids=frozenset(),
    )
    return ReplyParser(reply)


def parse(pieces, **options):
    parser = parser_for(**options)
    reasoning, content, calls = "", "", []
    for index, text in enumerate(pieces):
        piece = parser.feed(text, last=index == len(pieces) - 1)
        reasoning, content = reasoning + piece.reasoning, content + piece.content
        for call in piece.calls:
            assert call.index == len(calls) - (call.name is None)
            calls += [[call.name, ""]] if call.name else []
            calls[-1][1] += call.arguments
    return reasoning, content, calls


def check(text, expected, **options):
    assert parse([text], **options) == parse([*text, ""], **options) == expected
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], **options) == expected


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (CALL, "", "", [["f", ARGUMENTS]]),
        (f"Let me see.\n{CALL}\n{CALL}\n", "", "Let me see.", [["f", ARGUMENTS]] * 2),
        (f"<think>a < b</think>\n\n{CALL} Done", "a < b", "Done", [["f", ARGUMENTS]]),
        ('<tool_call>{"name": "g", "arguments": { \n}}', "", "", [["g", "{}"]]),
        ('<tool_call>{"name": "g"}</tool_call>', "", "", [["g", "{}"]]),
        ('<tool_call>{"arguments": "{\\"n\\": 1}", "name": "g"}</tool_call>', "", "", [["g", '{"n": 1}']]),
        ('<tool_call>{"name": "f", "arguments": {"n": 1', "", "", [["f", '{"n": 1']]),  # cut off by length
        ('<|python_tag|>{"name": "f", "parameters": {"n": 1}}', "", "", [["f", '{"n": 1}']]),
        (
            '{"name":"f","parameters":{}}; {"type": "function", "name": "g", "parameters": {}}',
            "",
            "",
            [["f", "{}"], ["g", "{}"]],
        ),
        (f"<think>{CALL}</thin", f"{CALL}</thin", "", []),
    ],
)
def test_calls_and_reasoning_are_split_off(text, reasoning, content, calls):
    check(text, (reasoning, content, calls))


@pytest.mark.parametrize(
    "text",
    [
        " plain text \n",
        "<thin",
        "a <think>later</think> tag",
        'use <tool_call> like {"name": "f"} <tool_ca',
        '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>',
        '{"name": "f"}',
        '{"name": ["f"], "parameters": {}} and more',
        '{"name": "f", "para',
    ],
)
def test_what_is_no_call_stays_content(text):
    check(text, ("", text, []))


def test_the_requests_options_apply():
    check(CALL, ("", CALL, []), names=())
    check(CALL * 2, ("", "", [["f", ARGUMENTS]]), one_call=True)
    check("so</think>\nyes", ("so", "yes", []), in_reasoning=True)


def test_arguments_stream_before_the_call_is_complete():
    parser = parser_for()
    (call,) = parser.feed('<tool_call>{"name": "f", "arguments": {"text": "so f', last=False).calls
    assert (call.name, call.arguments) == ("f", '{"text": "so f')


def test_any_jumble_of_fragments_parses_alike_whole_and_by_character():
    fragments = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        '{"name": "f"',
        ', "arguments": ',
        "<|python_tag|>",
    ]
    fragments += [*'{}}"\\;< \nx', CALL]
    for seed in range(3000):
        text = "".join(random.Random(seed).choices(fragments, k=8))
        assert parse([text]) == parse([*text, ""]), text
