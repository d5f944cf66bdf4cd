"""From a conversation to a prompt, against transformers."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.tools import HERMES, THINKING, WEATHER
from tune.engine import ConfigError, RequestError, SamplingParams

ARGUMENTS = {"city": "Oslo", "days": 2}
NOTHING = SamplingParams(max_tokens=0)


def round_trip(arguments, content):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "dry"},
    ]


def test_tools_and_calls_reach_the_template_as_in_transformers(make_llm, tiny):
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        round_trip(ARGUMENTS, ""), tools=[WEATHER], chat_template=HERMES, add_generation_prompt=True
    )["input_ids"]
    sent = round_trip(json.dumps(ARGUMENTS), None)
    assert make_llm(chat_template=HERMES).chat(sent, NOTHING, tools=[WEATHER])[0].prompt_token_ids == expected


def test_a_template_that_knows_no_tools_still_gets_them_with_calls_and_results(make_llm):
    messages = [{"role": "developer", "content": "Be brief."}, *round_trip(json.dumps(ARGUMENTS), None)]
    prompt = make_llm().chat(messages, NOTHING, tools=[WEATHER])[0].prompt
    assert prompt.startswith("<s>[system]Be brief.") and json.dumps(WEATHER["function"]) in prompt
    assert f'[assistant]<tool_call>\n{{"name": "get_weather", "arguments": {json.dumps(ARGUMENTS)}}}' in prompt
    assert "[user]<tool_response>\ndry\n</tool_response>" in prompt


def test_a_final_message_can_be_continued(make_llm):
    messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "1, 2,"}]
    assert make_llm().chat(messages, NOTHING, continue_final_message=True)[0].prompt.endswith("[assistant]1, 2,")


def test_a_template_from_a_file_takes_variables_but_no_options(make_llm):
    Path("chat.jinja").write_text(THINKING, encoding="utf-8-sig")
    llm, hello = make_llm(chat_template="chat.jinja"), [{"role": "user", "content": "hello"}]
    (output,) = llm.chat(hello, NOTHING, chat_template_kwargs={"enable_thinking": False})
    assert output.prompt.startswith("<s>") and output.prompt.endswith("<think></think>")
    for option in ("chat_template", "tokenize", "messages"):
        with pytest.raises(RequestError, match=f"chat_template_kwargs: {option} cannot be set"):
            llm.chat(hello, chat_template_kwargs={option: "{{ 1 }}"})


@pytest.mark.parametrize(("template", "message"), [("absent.jinja", "No such file"), ("\n{% if %}", "at line 2")])
def test_a_faulty_template_is_refused_at_the_start(make_llm, template, message):
    with pytest.raises(ConfigError, match=rf"model\.chat_template.*{message}"):
        make_llm(chat_template=template)
