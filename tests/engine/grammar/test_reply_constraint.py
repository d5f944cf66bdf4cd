"""An offered tool's grammar starts only once a call has begun, and a budget ends the thinking."""

import json
import random

import jsonschema
import pytest

from support.models import EOS, VOCAB_SIZE
from support.templates import AGENT, BY_FORMAT
from support.tools import WEATHER
from tune.engine import RequestError, SamplingParams
from tune.engine.frontend.chat.formats.writing import write_calls
from tune.engine.frontend.chat.parsing.reply_parser import calls_in, parse_reply

HELLO = [{"role": "user", "content": "hello"}]


def continuation(llm, start, seed):
    """Returns the output of a model that writes `start`, and then picks at random among the tokens that it may."""
    generation = llm._input_processor.prepare({"messages": HELLO, "tools": [WEATHER]}, SamplingParams())
    constraint = llm._compiler.submit(generation.input.request.grammar).constraint()
    tokens = generation.tokenizer.encode(start, "text", add_special_tokens=False)
    for token in tokens:
        constraint.advance(token)
    rng = random.Random(seed)
    while (mask := constraint.mask()) and not constraint.done:
        allowed = [token for token in range(8 * len(mask)) if mask[token // 8] >> token % 8 & 1]
        if EOS in allowed:
            break
        tokens.append(rng.choice(allowed))
        constraint.advance(tokens[-1])
    return generation.input.reply, generation.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("hermes", "Let me look.\n<tool_call>"),
        ("llama3", '{"name": "get_weather"'),
        ("mistral", "[TOOL_CALLS]"),
        ("qwen3-coder", "<think>a <tool_call> b</think><tool_call>"),
        ("lfm2", "<|tool_call_start|>"),
        ("harmony", "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary to"),
    ],
)
def test_once_a_call_has_begun_its_arguments_follow_the_schema(make_llm, name, start):
    llm = make_llm(chat_template=BY_FORMAT[name])
    for seed in range(5):
        (_, arguments), *_ = calls_in(parse_reply(*continuation(llm, start, seed)))
        jsonschema.validate(json.loads(arguments), WEATHER["function"]["parameters"])


@pytest.mark.parametrize("start", ["Hello", '{"name": "Ada", ', "<think>a <tool_call>", 'So {"name": "get_weather"'])
def test_other_text_stays_free(make_llm, start):
    assert continuation(make_llm(chat_template=AGENT), start, seed=0)[1] == start


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "gemma4", "lfm2"])
def test_offered_arguments_may_come_in_any_order_but_once_each_and_with_the_required_ones(make_llm, name):
    llm = make_llm(chat_template=BY_FORMAT[name])
    properties = {"limit": {"type": "integer"}, "query": {"type": "string"}, "tags": {"type": "array"}}
    tool = {"function": {"name": "find", "parameters": {"properties": properties, "required": ["query"]}}}
    generation = llm._input_processor.prepare({"messages": HELLO, "tools": [tool]}, SamplingParams())

    def allows(**arguments):
        constraint = llm._compiler.submit(generation.input.request.grammar).constraint()
        text = write_calls(generation.input.reply.format.calls[0], [("find", arguments)]).replace("again", "query")
        for token in [*generation.tokenizer.encode(text, "text", add_special_tokens=False), EOS]:
            if (mask := constraint.mask()) and not mask[token // 8] >> token % 8 & 1:
                return False
            constraint.advance(token)
        return True

    assert allows(query="a") and allows(tags=[1], query="a", limit=7) and allows(limit=7, query="a")
    assert not (allows(limit=7) or allows(query="a", again="b") or allows(query="a", limit="b") or allows())


def test_no_grammar_cuts_short_the_strings_of_a_model_that_leaves_its_quotes_unescaped(make_llm):
    unescaped = """{{ '"' ~ value ~ '"' if value is string else value }}"""
    llm = make_llm(chat_template=BY_FORMAT["lfm2"].replace("{{ value | tojson }}", unescaped))
    processed = llm._input_processor.prepare({"messages": HELLO, "tools": [WEATHER]}, SamplingParams()).input
    text = '<|tool_call_start|>[get_weather(city="the "big" one", days=2)]<|tool_call_end|>'
    ((_, arguments),) = calls_in(parse_reply(processed.reply, text))
    assert json.loads(arguments) == {"city": 'the "big" one', "days": 2} and processed.request.grammar is None


@pytest.mark.parametrize("budget", [0, 7])
def test_thinking_is_closed_after_its_budget_and_the_answer_goes_on(make_llm, budget):
    llm = make_llm(chat_template=AGENT)
    params = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, chat_template_kwargs={"enable_thinking": True})
    params = params.changed(logit_bias=dict.fromkeys(range(VOCAB_SIZE - 40, VOCAB_SIZE), 50))
    (free,), (limited,) = (
        llm.chat(HELLO, each)[0].outputs for each in (params, params.changed(thinking_token_budget=budget))
    )
    thought = llm._tokenizer.decode(free.token_ids[:budget])
    assert limited.text.startswith(f"{thought}\n</think>") and "</think>" not in free.text
    assert len(limited.token_ids) == 40


def test_a_budget_needs_a_chat(make_llm):
    with pytest.raises(RequestError, match="thinking_token_budget: applies only to a chat"):
        make_llm().generate("hello", SamplingParams(thinking_token_budget=1))
