"""Through each API, an agent's turn computes only what is new, and is counted in the metrics and the log."""

import itertools
import secrets

import pytest

from support.commands import eventually, metrics
from support.tools import WEATHER

pytestmark = pytest.mark.slow

TURNS = 20
BLOCK = 16
FUNCTION = WEATHER["function"]

# Each yields every turn's prompt tokens, and those of them that came from the cache.


def chat_turns(openai_sdk, _):
    messages = [{"role": "user", "content": "Chat"}]
    while True:
        request = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
        answer = openai_sdk.chat.completions.create(model="agent", messages=messages, **request, seed=0)
        yield answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens
        message = answer.choices[0].message
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "dry"}]


def response_turns(openai_sdk, _):
    turn = {"input": "Respond"}
    while True:
        request = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required", "parallel_tool_calls": False}
        answer = openai_sdk.responses.create(model="agent", instructions="Go on", **request, **turn)
        yield answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens
        result = {"type": "function_call_output", "call_id": answer.output[0].call_id, "output": "dry"}
        turn = {"previous_response_id": answer.id, "input": [result]}


def message_turns(_, anthropic_sdk):
    messages = [{"role": "user", "content": "Message"}]
    while True:
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={secrets.token_hex(3)};"}
        answer = anthropic_sdk.messages.create(
            model="agent",
            max_tokens=300,
            system=[header, {"type": "text", "text": "Go on"}],
            messages=messages,
            tools=[{"name": "get_weather", "input_schema": FUNCTION["parameters"]}],
            tool_choice={"type": "tool", "name": "get_weather"},
        )
        cached = answer.usage.cache_read_input_tokens
        yield answer.usage.input_tokens + cached, cached
        messages += [
            {"role": "assistant", "content": answer.content},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": answer.content[0].id, "content": "dry"}],
            },
            {"role": "system", "content": "Keep going"},
        ]


@pytest.mark.parametrize(
    ("turns", "path"),
    [(chat_turns, "/v1/chat/completions"), (response_turns, "/v1/responses"), (message_turns, "/v1/messages")],
)
def test_a_turn_reads_all_of_the_previous_prompt_from_the_cache(
    agent_server, api_key, openai_sdk, anthropic_sdk, turns, path
):
    def counted():
        found = metrics(agent_server.url, headers={"x-api-key": api_key})
        return found["vllm:prompt_tokens_total"], found["vllm:e2e_request_latency_seconds_count"]

    tokens_before, requests_before = counted()
    usages = list(itertools.islice(turns(openai_sdk, anthropic_sdk), TURNS))
    for (previous_len, _), (prompt_len, cached) in itertools.pairwise(usages):
        assert previous_len - BLOCK <= cached < prompt_len
    eventually(lambda: counted() == (tokens_before + sum(length for length, _ in usages), requests_before + TURNS))
    eventually(lambda: agent_server.output.count(f"POST {path} 200") == TURNS)
