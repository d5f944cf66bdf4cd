"""Reasoning, content and tool calls come out the same wherever the text is cut."""

import random

import pytest

from tune.engine.frontend.chat.formats.known import KNOWN_FORMATS
from tune.engine.frontend.chat.formats.reply import ReplyFormat
from tune.engine.frontend.chat.formats.syntax import pieces_of
from tune.engine.frontend.chat.formats.writing import write_calls
from tune.engine.frontend.chat.parsing.reply_parser import ReplyParser, calls_in, joined

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "}\\"{", "n": 12}}\n</tool_call>'
ARGUMENTS = '{"a": "}\\"{", "n": 12}'


def parser_for(names=("f", "g"), tools="hermes", **options):
    return ReplyParser(ReplyFormat(format=KNOWN_FORMATS[tools], functions={name: {} for name in names}, **options))


def parse(texts, **options):
    parser = parser_for(**options)
    pieces = joined(piece for index, text in enumerate(texts) for piece in parser.feed(text, index == len(texts) - 1))
    reasoning, content = ("".join(text for kind, text in pieces if kind == own) for own in ("reasoning", "content"))
    return reasoning, content, list(map(list, calls_in(pieces)))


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
        ('{"name": "f", "parameters": {"n": 1}}', "", "", [["f", '{"n": 1}']]),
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


@pytest.mark.parametrize(
    ("tools", "text", "calls"),
    [
        ("llama3", '<|python_tag|>{"name": "f", "parameters": {"n": 1}}', [["f", '{"n": 1}']]),
        (
            "llama3",
            '{"name":"f","parameters":{}}; {"type": "function", "name": "g", "parameters": {}}',
            [["f", "{}"], ["g", "{}"]],
        ),
        ("pythonic", "[f(a='it\\'s', b=None), g()]", [["f", '{"a": "it\'s", "b": null}'], ["g", "{}"]]),
        ("harmony", "<|channel|>analysis to=functions.f <|constrain|>json<|message|>{}", [["f", "{}"]]),
        ("harmony", " to=functions.f<|channel|>commentary json<|message|>{}", [["f", "{}"]]),
    ],
)
def test_a_formats_other_spellings_are_read(tools, text, calls):
    check(text, ("", "", calls), tools=tools)


def test_the_requests_options_apply():
    check(CALL, ("", CALL, []), names=())
    check(CALL * 2, ("", "", [["f", ARGUMENTS]]), one_call=True)
    check("so</think>\nyes", ("so", "yes", []), in_reasoning=True)


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "so f'),
        ("glm", "<tool_call>f<arg_key>text</arg_key><arg_value>so f"),
        ("gemma4", '<|tool_call>call:f{text:<|"|>so f'),
    ],
)
def test_arguments_stream_before_the_call_is_complete(tools, text):
    schema = {"properties": {"text": {"type": "string"}}}
    parser = ReplyParser(ReplyFormat(format=KNOWN_FORMATS[tools], functions={"f": schema}))
    assert calls_in(parser.feed(text, is_last=False)) == [("f", '{"text": "so f')]


@pytest.mark.parametrize("tools", KNOWN_FORMATS)
def test_any_jumble_of_fragments_parses_alike_whole_and_by_character(tools):
    known = KNOWN_FORMATS[tools]
    calls = [write_calls(syntax, [("f", {"a": "x", "n": [1]}), ("g", {})]) for syntax in known.all_calls]
    noise = [known.reasoning.open, known.reasoning.close, *known.boundaries, *'{}"\\;< \nx']
    num_with_calls = 0
    for seed in range(300):
        rng = random.Random(seed)
        pieces = rng.choices(noise, k=rng.randrange(3)) + pieces_of(rng.choice(calls)) * 2
        for _ in range(3):
            at = rng.randrange(len(pieces))
            pieces[at : at + rng.randrange(3)] = [rng.choice(noise)]
        text = "".join(pieces)
        whole = parse([text], tools=tools)
        assert whole == parse([*text, ""], tools=tools), text
        num_with_calls += bool(whole[2])
    assert num_with_calls > 30
