"""Chats are rewritten for the templates that would refuse or drop a part of them, and for no others."""

import pytest

from support.templates import BY_FORMAT, HERMES_CALL, LLAMA_CALL, refuses, template
from support.tools import CLOCK, WEATHER
from tune.engine import RequestError, SamplingParams

NOTHING = SamplingParams(max_tokens=0)
TWO_CALLS = [
    {"id": f"call_{name}_0123456789", "type": "function", "function": {"name": "get_time", "arguments": arguments}}
    for name, arguments in (("a", '{"zone": "east"}'), ("b", '{"zone": "west"}'))
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": "Be kind."},
    {"role": "user", "content": "Times?"},
    {"role": "assistant", "content": None, "tool_calls": TWO_CALLS},
    {"role": "tool", "tool_call_id": TWO_CALLS[0]["id"], "content": "noon"},
    {"role": "tool", "tool_call_id": TWO_CALLS[1]["id"], "content": "dawn"},
    {"role": "system", "content": "Be quick."},
    {"role": "user", "content": "Thanks."},
]
_TAKES_TURNS = refuses("(m.role == 'user') != (loop.index0 % 2 == 0)")
STRICT = {
    "short ids": template(
        refuses("call.id | length != 9") + HERMES_CALL,
        checks=refuses("m.role == 'tool' and m.tool_call_id | length != 9"),
    ),
    "only users and assistants in turn": template(checks=refuses("m.role not in ('user', 'assistant')") + _TAKES_TURNS),
    "a system message only at first": template(HERMES_CALL, checks=refuses("m.role == 'system' and not loop.first")),
    "one call in a turn": template(refuses("loop.length > 1") + LLAMA_CALL),
    "arguments as text": template(
        '<tool_call>{"name": "{{ f.name }}", "arguments": {{ "" + f.arguments }}}</tool_call>'
    ),
    "no listing": BY_FORMAT["deepseek-v3"].replace("{{ tools | tojson }}", ""),
}


def prompt_of(llm, messages, **fields):
    return llm.chat(messages, NOTHING, **fields)[0].prompt


@pytest.mark.parametrize("name", STRICT)
def test_a_strict_template_gets_all_of_an_agents_chat_and_keeps_its_start(make_llm, name):
    llm = make_llm(chat_template=STRICT[name])
    prompt = prompt_of(llm, CHAT, tools=[WEATHER])
    places = [prompt.index(word) for word in ("brief", "kind", "Times?", "east", "noon", "dawn", "quick", "Thanks")]
    assert places == sorted(places) and "west" in prompt and WEATHER["function"]["description"] in prompt
    assert prompt.startswith(prompt_of(llm, CHAT[:3], tools=[WEATHER]))


def test_a_template_that_takes_anything_gets_the_turns_as_they_came(make_llm):
    prompt = prompt_of(make_llm(chat_template=BY_FORMAT["hermes"]), [*CHAT, {"role": "critic", "content": "No."}])
    assert prompt.startswith("<s>[system]Be brief.</s>[system]Be kind.</s>[user]")
    assert prompt.endswith("[tool]dawn</s>[system]Be quick.</s>[user]Thanks.</s>[critic]No.</s>[assistant]")


def test_a_role_that_the_template_would_drop_is_refused(make_llm):
    llm = make_llm(
        chat_template="{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(RequestError, match=r"messages\.0\.role: .*no role 'critic'"):
        prompt_of(llm, [{"role": "critic", "content": "No."}])


def test_arguments_that_were_cut_short_render_again(make_llm):
    call = {"id": "a", "function": {"name": "get_time", "arguments": '{"zone": "ea'}}
    messages = [CHAT[2], {"role": "assistant", "tool_calls": [call]}, CHAT[4]]
    assert '"zone": "ea' in prompt_of(make_llm(chat_template=BY_FORMAT["qwen3-coder"]), messages, tools=[CLOCK])


@pytest.mark.parametrize("listing", ["", "{% for each in documents or [] %}({{ each.text }}){% endfor %}"])
def test_documents_reach_the_prompt_once(make_llm, listing):
    llm = make_llm(chat_template=listing + BY_FORMAT["hermes"])
    prompt = prompt_of(llm, CHAT[2:3], documents=[{"title": "Tides", "text": "High at six"}])
    assert prompt.count("High at six") == 1 and ("[system]" in prompt) == (not listing)
