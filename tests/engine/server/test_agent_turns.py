"""Through each API, an agent's turn computes only what is new, and is counted in the metrics and the log."""

import itertools
import secrets

import anthropic
import pytest

from support.commands import eventually, metrics
from support.tools import WEATHER

pytestmark = pytest.mark.slow

TURNS = 20
BLOCK = 16
FUNCTION = WEATHER["function"]

# Each yields every turn's prompt tokens, those of them that came from the cache, and its output tokens.


def chat_turns(smollm2, _):
    messages = [{"role": "user", "content": "Chat"}]
    while True:
        request = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
        answer = smollm2.chat.completions.create(model="smol", messages=messages, **request, temperature=0)
        yield (
            answer.usage.prompt_tokens,
            answer.usage.prompt_tokens_details.cached_tokens,
            answer.usage.completion_tokens,
        )
        message = answer.choices[0].message
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "dry"}]


def response_turns(smollm2, _):
    turn = {"input": "Respond"}
    while True:
        request = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required", "parallel_tool_calls": False}
        answer = smollm2.responses.create(model="smol", instructions="Go on", temperature=0, **request, **turn)
        yield answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens, answer.usage.output_tokens
        result = {"type": "function_call_output", "call_id": answer.output[0].call_id, "output": "dry"}
        turn = {"previous_response_id": answer.id, "input": [result]}


def message_turns(_, anthropic_sdk):
    messages = [{"role": "user", "content": "Message"}]
    while True:
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={secrets.token_hex(3)};"}
        answer = anthropic_sdk.messages.create(
            model="smol",
            max_tokens=300,
            extra_body={"temperature": 0},
            system=[header, {"type": "text", "text": "Go on"}],
            messages=messages,
            tools=[{"name": "get_weather", "input_schema": FUNCTION["parameters"]}],
            tool_choice={"type": "tool", "name": "get_weather"},
        )
        cached = answer.usage.cache_read_input_tokens
        yield answer.usage.input_tokens + cached, cached, answer.usage.output_tokens
        messages += [
            {"role": "assistant", "content": answer.content},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": answer.content[0].id, "content": "dry"}],
            },
            {"role": "system", "content": "Keep going"},
        ]


@pytest.fixture
def anthropic_sdk(smollm2_server, api_key):
    with anthropic.Anthropic(base_url=smollm2_server.url, api_key=api_key, max_retries=0) as client:
        yield client


@pytest.mark.parametrize(
    ("turns", "path"),
    [(chat_turns, "/v1/chat/completions"), (response_turns, "/v1/responses"), (message_turns, "/v1/messages")],
)
def test_a_turn_reads_the_previous_prompt_and_answer_from_the_cache(
    smollm2_server, api_key, smollm2, anthropic_sdk, turns, path
):
    def counted():
        found = metrics(smollm2_server.url, headers={"x-api-key": api_key})
        return found["vllm:prompt_tokens_total"], found["vllm:e2e_request_latency_seconds_count"]

    tokens_before, requests_before = counted()
    usages = list(itertools.islice(turns(smollm2, anthropic_sdk), TURNS))
    for (previous_len, _, output_len), (prompt_len, cached, _) in itertools.pairwise(usages):
        assert previous_len + output_len - 2 * BLOCK <= cached < prompt_len
    eventually(lambda: counted() == (tokens_before + sum(length for length, *_ in usages), requests_before + TURNS))
    eventually(lambda: smollm2_server.output.count(f"path={path} status=200") == TURNS)
