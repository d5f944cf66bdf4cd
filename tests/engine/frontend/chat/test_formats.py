"""Each tool format is found from its template, and gives a parser and a grammar that agree with that template."""

import json
import shutil

import jsonschema
import pytest
from transformers import AutoTokenizer

from support.models import edit_json
from support.templates import BY_FORMAT, template
from support.tools import CLOCK, WEATHER
from tune.engine import SamplingParams
from tune.engine.config.model import ModelConfig, ToolFormatName
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.chat.formats.known import KNOWN_FORMATS
from tune.engine.frontend.chat.parsing.reply_parser import ReplyParser, calls_in, joined, parse_reply
from tune.engine.frontend.chat.template import ChatRenderer
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.models.loading import hub

ASK = [{"role": "user", "content": "Go"}]
TYPES = {"code": "string", "count": "integer", "flags": "array", "more": "object", "ok": "boolean", "version": "string"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": PARAMETERS}}, CLOCK]
CODE = "\n    if a < b: print(\"é}\", '\\n')  \n\treturn [1]\n"
ARGUMENTS = {"code": CODE, "count": 3, "flags": ["a", 1.5], "more": {"b": None}, "ok": True, "version": "1.10"}
CALLS = [("edit", ARGUMENTS), ("get_time", {})]


def renderer_of(folder, **settings):
    model = ModelConfig(name=str(folder), **settings)
    return ChatRenderer(Tokenizer(model, hub.locate(model)))


def prompt_of(renderer, messages, **fields):
    return renderer.render(Conversation(messages=messages, tools=TOOLS, **fields), SamplingParams(), 1 << 20)


def calling(calls):
    made = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def written_by(tiny, source, turn):
    """Returns what a model would write for a turn, as transformers renders it."""
    chat = AutoTokenizer.from_pretrained(tiny).apply_chat_template([*ASK, turn], chat_template=source, tokenize=False)
    return chat.partition("[assistant]")[2].removesuffix("</s>")


def parsed_at_every_split(reply, text):
    whole = parse_reply(reply, text)
    for parts in (text, *((text[:cut], text[cut:]) for cut in range(len(text)))):
        parser = ReplyParser(reply)
        assert joined([piece for part in parts for piece in parser.feed(part, False)] + parser.feed("", True)) == whole
    return whole


def test_a_recipe_can_name_every_known_format():
    assert set(ToolFormatName.__args__) == {"auto", *KNOWN_FORMATS}


@pytest.mark.parametrize("name", BY_FORMAT)
def test_calls_that_a_template_writes_are_parsed_back_and_render_the_same_again(tiny, name):
    renderer = renderer_of(tiny, chat_template=BY_FORMAT[name])
    profile = renderer.profile(has_tools=True)
    assert (profile.format.name, profile.source) == (name.partition(",")[0], "template")

    prompt = prompt_of(renderer, ASK)
    text = written_by(tiny, BY_FORMAT[name], calling(CALLS) | {"reasoning_content": "a < b"})
    thought, *rest = parsed_at_every_split(prompt.reply, text)
    calls = calls_in(rest)
    assert thought == ("reasoning", "a < b") and len(rest) == 2 * len(CALLS)
    assert [(called, json.loads(arguments)) for called, arguments in calls] == CALLS

    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "done"}
    following = prompt_of(renderer, [*ASK, calling(calls) | {"reasoning_content": thought.text}, result])
    assert following.text.startswith(prompt.text + text)


@pytest.mark.parametrize("name", BY_FORMAT)
def test_an_answer_comes_back_without_its_marks(tiny, name):
    turn = {"role": "assistant", "reasoning_content": "Hm.", "content": "Use {a} or [b] <c>."}
    reply = prompt_of(renderer_of(tiny, chat_template=BY_FORMAT[name]), ASK).reply
    pieces = parsed_at_every_split(reply, written_by(tiny, BY_FORMAT[name], turn))
    assert pieces == [("reasoning", turn["reasoning_content"]), ("content", turn["content"])]


@pytest.mark.parametrize("name", BY_FORMAT)
def test_a_random_model_that_must_call_writes_valid_calls_in_its_format(make_llm, tiny, name):
    params = SamplingParams(n=8, seed=0, temperature=5, max_tokens=400, thinking_token_budget=3)
    fields = {"tools": [WEATHER, CLOCK], "tool_choice": "required", "parallel_tool_calls": False}
    (output,) = make_llm(chat_template=BY_FORMAT[name]).chat(ASK, params, **fields)
    conversation = Conversation(messages=ASK, **fields)
    reply = renderer_of(tiny, chat_template=BY_FORMAT[name]).render(conversation, params, 1 << 20).reply
    calls = [calls_in(parse_reply(reply, choice.text)) for choice in output.outputs]
    for ((called, arguments),) in calls:
        schema = {"const": {}} if called == "get_time" else WEATHER["function"]["parameters"]
        jsonschema.validate(json.loads(arguments), schema)
    assert {called for ((called, _),) in calls} == {"get_weather", "get_time"}


def test_a_recipes_format_is_parsed_and_written_where_the_template_has_none(tiny):
    renderer = renderer_of(tiny, tool_format="qwen3-coder")
    text = written_by(tiny, BY_FORMAT["qwen3-coder"], calling(CALLS))
    calls = calls_in(parse_reply(prompt_of(renderer, ASK).reply, text))
    assert [(called, json.loads(arguments)) for called, arguments in calls] == CALLS
    assert text in prompt_of(renderer, [*ASK, calling(calls)]).text


def test_a_declared_response_template_gives_the_format(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    calls = {"open": "<ask>", "close": "</ask>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {"close": "</s>"}}
    edit_json(folder / "tokenizer_config.json", response_template={"start_anchor": "[assistant]", "fields": fields})
    renderer = renderer_of(folder, chat_template=template(thought=""))
    assert renderer.profile(has_tools=True).source == "response_template"
    text = '<hm>So.</hm><ask>{"name": "edit", "arguments": {"count": 1}}</ask>'
    pieces = parsed_at_every_split(prompt_of(renderer, ASK).reply, text)
    assert pieces == [("reasoning", "So."), ("call", "edit"), ("arguments", '{"count": 1}')]
