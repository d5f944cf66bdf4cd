"""A real `tune up`, driven by the official client and by raw HTTP."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.commands import eventually, up
from tune.engine import SamplingParams

KEY = "sesame"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    env = {"TUNE_API_KEY": KEY, "TUNE_HOME": str(tmp_path_factory.mktemp("home"))}
    with up(tiny, "cache.memory=16MiB", "server.served_model_name=[tiny, alias]", env=env) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http:
        yield http


def test_completions_equal_offline_generation_streamed_or_not(client, make_llm):
    (offline,) = make_llm().generate("hello world", SamplingParams(seed=3, max_tokens=40, top_p=0.9), use_tqdm=False)
    expected = offline.outputs[0]
    for prompt in ("hello world", offline.prompt_token_ids, ["hello world"]):
        request = {"model": "tiny", "prompt": prompt, "seed": 3, "max_tokens": 40, "top_p": 0.9}
        whole = client.completions.create(**request)
        Completion.model_validate(whole.to_dict())
        *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
        assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == expected.text
        assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
        assert last.usage == whole.usage
        assert whole.usage.prompt_tokens == len(offline.prompt_token_ids)
        assert whole.usage.completion_tokens == len(expected.token_ids)


def test_chat_equals_offline_chat_streamed_or_not(client, make_llm):
    (offline,) = make_llm().chat(HELLO, SamplingParams(temperature=0, max_tokens=20), use_tqdm=False)
    request = {"model": "alias", "messages": HELLO, "temperature": 0, "max_completion_tokens": 20}
    whole = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict())
    chunks = [
        ChatCompletionChunk.model_validate(c.to_dict()) for c in client.chat.completions.create(**request, stream=True)
    ]
    assert whole.model == "alias"
    assert chunks[0].choices[0].delta.role == "assistant"
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert whole.choices[0].message.content == streamed == offline.outputs[0].text


def test_usage_counts_cached_tokens_for_the_same_salt_only(client):
    def cached(salt):
        answer = client.completions.create(model="tiny", prompt=[9] * 40, max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_models_and_health(client, server):
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    assert httpx.get(f"{server.url}/health").status_code == 200


@pytest.mark.parametrize("route", ["GET /v1/models", "POST /v1/completions", "POST /v1/chat/completions"])
def test_every_route_but_health_needs_the_key(server, route):
    method, path = route.split()
    assert httpx.request(method, server.url + path, headers={"Authorization": "Bearer no"}).status_code == 401


BAD_COMPLETIONS = [
    ({"prompt": [1, 300]}, "prompt", "300 is not a token id"),
    ({"prompt": [-1]}, "prompt", "not a token id"),
    ({"prompt": [1, 2.5]}, "prompt", "not a token id"),
    ({"prompt": [1, True]}, "prompt", "not a token id"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": 7}, "prompt", "string"),
    ({"prompt": None}, "prompt", "string"),
    ({"prompt": ["a", "b"]}, "prompt", "several prompts"),
    ({"prompt": [5] * 1024}, "prompt", "1024 tokens leave no room"),
    ({"prompt": "x" * 100_000}, "prompt", "100000 characters"),
    ({"prompt": [5] * 1000, "max_tokens": 25}, "max_tokens", "1025, more than the context of 1024"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"max_tokens": 10**30}, "max_tokens", "more than the context"),
    ({"temperature": "hot"}, "temperature", "number"),
    ({"temperature": -0.1}, "temperature", "-0.1"),
    ({"top_p": 2}, "top_p", "0 to 1"),
    ({"seed": 10**30}, "seed", "64-bit"),
    ({"stop": [1]}, "stop", "strings"),
    ({"stop_token_ids": [10**12]}, "stop_token_ids", "not a token id"),
    ({"priority": 1}, "priority", "scheduler.policy=priority"),
    ({"n": 2}, "n", "not supported"),
    ({"logprobs": 0}, "logprobs", "not supported"),
    ({"max_token": 5}, "max_token", "did you mean max_tokens"),
]
BAD_CHATS = [
    ({"messages": []}, "messages", "at least one"),
    ({"messages": [{"role": "pirate", "content": "arr"}]}, "messages.0.role", "pirate"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "text parts"),
    ({"messages": [{"role": "tool", "content": "1"}]}, "messages", "no tools here"),
    ({"tools": [{"type": "function"}]}, "tools", "not supported"),
]


@pytest.mark.parametrize(
    ("path", "fields", "param", "message"),
    [("/v1/completions", {"prompt": "a"} | fields, *rest) for fields, *rest in BAD_COMPLETIONS]
    + [("/v1/chat/completions", {"messages": HELLO} | fields, *rest) for fields, *rest in BAD_CHATS],
)
def test_a_bad_request_gets_a_400_that_names_the_field(http, path, fields, param, message):
    response = http.post(path, json=fields | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[1]", 400),
        (b"\xff\xfe", 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": ' + b"[" * 5000, 400),
        (b'{"prompt": "a", "model": "other"}', 404),
        (b" " * (9 << 20), 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_body_gets_an_error_in_openai_shape(http, content, status):
    response = http.post("/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def test_unsupported_fields_pass_when_they_ask_for_nothing(http):
    idle = {"n": 1, "frequency_penalty": 0, "logprobs": None, "echo": False, "top_k": 10**20, "top_p": 0, "seed": -1}
    assert http.post("/v1/completions", json={"prompt": "a"} | idle).status_code == 200


def test_bad_requests_leave_concurrent_ones_alone(http):
    good = {"prompt": "hello", "seed": 1, "max_tokens": 200, "ignore_eos": True, "return_token_ids": True}
    expected = http.post("/v1/completions", json=good).json()["choices"]
    bodies = [body for fields, _, _ in BAD_COMPLETIONS for body in (good, {"prompt": "a"} | fields)]
    with ThreadPoolExecutor(16) as threads:
        responses = list(threads.map(lambda body: http.post("/v1/completions", json=body), bodies))
    assert all(response.json()["choices"] == expected for response in responses[::2])
    assert len(expected[0]["token_ids"]) == 200


def test_a_disconnect_aborts_and_a_full_queue_refuses():
    """The engine runs one request and queues one. Those here would take many minutes if they were not aborted."""
    config = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 256, "intermediate_size": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 200_000}
    limits = ["scheduler.max_num_seqs=1", "scheduler.max_queue=1", "cache.memory=512MiB"]
    with up("no/files", "model.load_format=dummy", f"model.config={json.dumps(config)}", *limits) as server:

        def endless(stream):
            body = json.dumps({"prompt": [1], "max_tokens": 190_000, "ignore_eos": True, "stream": stream})
            connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
            connection.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            return connection

        def ask(prompt):
            return httpx.post(f"{server.url}/v1/completions", json={"prompt": prompt}, timeout=20)

        for running_streams, queued_streams in [(True, False), (False, True)]:
            with endless(running_streams), endless(queued_streams):
                eventually(lambda: ask([]).status_code == 503)
                assert ask([1]).headers["retry-after"] == "1"
            eventually(lambda: ask([1]).status_code == 200)
