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
    "a system message only before a last user turn": template(HERMES_CALL).replace(
        "in messages %}", "in messages if m.role != 'system' or messages[-1].role == 'user' %}"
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
    assert "brief" in prompt_of(llm, CHAT[:6], tools=[WEATHER])


@pytest.mark.parametrize(
    "turns",
    [
        [{"role": "assistant", "content": "Welcome."}],
        [CHAT[2], {"role": "assistant", "content": ""}],
        [CHAT[2], CHAT[3]],
    ],
    ids=["a greeting", "an empty answer", "an interrupted call"],
)
def test_a_template_that_counts_turns_takes_any_history(make_llm, turns):
    counted = "messages | rejectattr('tool_calls') | selectattr('role', 'in', ['user', 'assistant'])"
    checks = refuses("(m.role == 'user') != (loop.index0 % 2 == 0) or (m.role == 'assistant' and not m.content)")
    llm = make_llm(chat_template=f"{{% for m in {counted} %}}{checks}{{% endfor %}}{BY_FORMAT['mistral']}")
    messages = [CHAT[0], *turns, CHAT[-1]]
    prompt = prompt_of(llm, messages, tools=[CLOCK])
    assert all((message["content"] or "") in prompt for message in messages)


def test_a_result_that_the_template_would_write_as_a_users_words_is_marked(make_llm):
    llm = make_llm(chat_template=BY_FORMAT["hermes"].replace("{{ m.role }}", "{{ m.role | replace('tool', 'user') }}"))
    assert "[user]<tool_response>\nnoon\n</tool_response>" in prompt_of(llm, CHAT[2:6], tools=[CLOCK])


@pytest.mark.parametrize(
    ("parameter", "shown"),
    [
        ({"type": "string", "description": "A zone"}, "zone: string, A zone;"),
        ({"$ref": "#/$defs/zone"}, "zone: string, East or west;"),
        ({"$ref": "#"}, "zone: object, ;"),
        ({"type": ["string", "null"]}, 'zone: string, {"type": ["string", "null"]};'),
    ],
)
def test_a_template_that_describes_tools_itself_gets_schemas_that_it_can_describe(make_llm, parameter, shown):
    listing = (
        "{% for tool in tools %}{% for name, each in tool.function.parameters.properties.items() %}"
        "{{ name + ': ' + each.type }}, {{ each.description }};{% endfor %}{% endfor %}"
    )
    llm = make_llm(chat_template=BY_FORMAT["hermes"].replace("{{ tools | tojson }}", listing))
    zone = {"type": "string", "description": "East or west"}
    function = {"name": "f", "parameters": {"properties": {"zone": parameter}, "$defs": {"zone": zone}}}
    assert shown in prompt_of(llm, CHAT[2:3], tools=[{"function": function}])


def test_a_template_that_takes_too_long_for_a_long_chat_is_stopped(make_llm, monkeypatch):
    monkeypatch.setattr("tune.engine.frontend.chat.template.MAX_RENDER_S", 0.05)
    endless = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{{ c.absent }}" + "{% endfor %}" * 3
    with pytest.raises(RequestError, match=r"messages: .*takes over 0\.05 s"):
        prompt_of(make_llm(chat_template=endless + BY_FORMAT["hermes"]), CHAT[2:3] * 1000)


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
