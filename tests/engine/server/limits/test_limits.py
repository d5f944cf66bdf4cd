"""A request is refused up front if it costs too much. Otherwise it is answered, and the server goes on."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from support.clients import events_of, send_raw, texts_of
from support.commands import API_SERVER, ENGINE, eventually, metrics, up
from support.models import save_llama

pytestmark = pytest.mark.slow

MIB = 1 << 20
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A server whose model has a context of 131,072 tokens, and layers that see only a few of them."""
    save_llama(folder := tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 17, num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mistral", "sliding_window": 32}
    (folder / "config.json").write_text(json.dumps(config))
    settings = ["cache.memory=256MiB", "logs.format=json", "scheduler.max_num_batched_tokens=2048"]
    with up(folder, *settings, env={"TUNE_HOME": str(tmp_path_factory.mktemp("home"))}) as server:
        first = server.child(API_SERVER)
        yield server
        assert server.child(API_SERVER) == first


def post(server, body, path="/v1/completions"):
    return httpx.post(server.url + path, json=body, timeout=120)


def streamed(server, body):
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body | {"stream": True}, timeout=120) as response:
        return texts_of(events_of(response))


def peak_bytes(server):
    with open(f"/proc/{server.child(API_SERVER).pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def upload(server, declared_bytes, sent_bytes):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30)
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % declared_bytes)
    connection.sendall(b" " * sent_bytes)
    return connection


def nested(depth, inner):
    return inner if not depth else {"a": nested(depth - 1, inner)}


TOO_COSTLY = [
    ({"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 64, "stream": True}, "logprobs", "4194304"),
    ({"prompt": [5] * 4000, "n": 128, "prompt_logprobs": 64}, "prompt_logprobs", "4194304"),
    ({"prompt": [5], "n": 128, "logprobs": 64, "max_tokens": 600}, "logprobs", "4194304"),
    ({"prompt": [5] * 40_000, "n": 128}, "prompt", "4194304"),
    ({"prompt": [5] * 10_000, "n": 128, "use_beam_search": True}, "prompt", "1048576"),
    ({"prompt": [5], "n": 128, "max_tokens": 70_000}, "max_tokens", "8388608"),
    ({"prompt": ["a"] * 2048, "guided_choice": ["b" * 20_000]}, "guided_choice", "33554432"),
    ({"prompt": ["a"] * 2048, "stop_token_ids": [5] * 200}, "stop_token_ids", "262144"),
    ({"prompt": "1 " * 4_000_000}, "prompt", "more than 131072 tokens"),
    ({"prompt": [[]] * 600_000}, "body", "262144"),
    ({"messages": [{"role": "user", "content": ""}] * 50_000}, "messages", "8192"),
    ({"messages": [{"role": "user", "content": "<" * 3 * MIB}], "truncate_prompt_tokens": 9}, "messages", "2097152"),
    ({"messages": HELLO, "chat_template_kwargs": nested(150, [0] * 20_000)}, "messages", "2097152"),
]


@pytest.mark.parametrize(("body", "field", "limit"), TOO_COSTLY, ids=[each[1] for each in TOO_COSTLY])
def test_a_costly_request_gets_a_400_with_the_limit_before_any_work(roomy, body, field, limit):
    before = metrics(roomy.url)["vllm:prompt_tokens_total"]
    response = post(roomy, body, "/v1/chat/completions" if "messages" in body else "/v1/completions")
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert limit in response.json()["error"]["message"]
    assert metrics(roomy.url)["vllm:prompt_tokens_total"] == before


def test_the_routes_for_tokens_have_limits_too(roomy):
    assert "more than 524288 tokens" in post(roomy, {"prompt": "1 " * 1_000_000}, "/tokenize").text
    assert "the most is 524288" in post(roomy, {"tokens": [5] * 600_000}, "/detokenize").text


def test_a_chat_without_max_tokens_is_never_too_costly(roomy):
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "guided_choice": ["yes"]}
    choices = post(roomy, body, "/v1/chat/completions").json()["choices"]
    assert [each["message"]["content"] for each in choices] == ["yes"] * 128


def test_replacement_characters_are_echoed(roomy):
    prompt = "\ufffd" * 8000
    assert streamed(roomy, {"prompt": [prompt] * 8, "echo": True, "max_tokens": 0, "logprobs": 0}) == [prompt] * 8


def test_stop_strings_that_nearly_match_all_the_time_hold_nothing_up(roomy):
    (dash,) = post(roomy, {"prompt": "-", "add_special_tokens": False}, "/tokenize").json()["tokens"]
    stops = ["-" * (480 + index) + "x" + "-" * (543 - index) for index in range(64)]
    body = {"prompt": "a", "n": 60, "max_tokens": 300, "stop": stops, "allowed_token_ids": [dash]}
    assert streamed(roomy, body) == ["-" * 300] * 60


def test_a_huge_prompt_that_is_truncated_takes_little_memory(roomy):
    body = {"prompt": "1 " * 4_000_000, "truncate_prompt_tokens": 16, "max_tokens": 1}
    assert post(roomy, body).json()["usage"]["prompt_tokens"] == 16
    assert peak_bytes(roomy) < 600 * MIB


def test_a_large_answer_comes_whole_without_being_in_memory(roomy):
    body = {"prompt": [5] * 1000, "n": 8, "prompt_logprobs": 64, "max_tokens": 1}
    before, response = peak_bytes(roomy), post(roomy, body)
    assert [len(each["prompt_logprobs"]) for each in response.json()["choices"]] == [1000] * 8
    assert peak_bytes(roomy) - before < len(response.content) / 2


def test_an_answer_that_is_cut_off_is_logged_so(roomy):
    body = {"prompt": [5] * 1000, "n": 60, "prompt_logprobs": 64, "max_tokens": 2}
    with send_raw(roomy.url, body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"

    def statuses():
        lines = (json.loads(line) for line in roomy.output.splitlines() if line.startswith("{"))
        return [
            each["status"]
            for each in lines
            if (each.get("prompt_tokens"), each.get("completion_tokens")) == (1000, 120)
        ]

    eventually(statuses)
    assert statuses() == [499]


def test_unfinished_uploads_are_bounded_together_and_leave_room_for_small_requests(roomy):
    large = {"prompt": " " * MIB, "truncate_prompt_tokens": 1}
    before = roomy.child(API_SERVER).memory_info().rss
    with ExitStack() as uploads:
        for _ in range(60):
            uploads.enter_context(upload(roomy, 8 * MIB, 8 * MIB - 1))
        assert roomy.child(API_SERVER).memory_info().rss < before + 200 * MIB
        assert post(roomy, large).status_code == 503
        assert post(roomy, {"prompt": "a"}).status_code == 200
    eventually(lambda: post(roomy, large).status_code == 200)


def test_a_body_that_is_declared_too_large_is_refused_unread(roomy):
    with upload(roomy, 9 * MIB, 0) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_headers_that_never_end_are_cut_off(roomy):
    with socket.create_connection(("127.0.0.1", httpx.URL(roomy.url).port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_what_admitted_requests_will_hold_is_bounded_together(roomy):
    large = {"prompt": [5], "n": 64, "max_tokens": 130_000, "ignore_eos": True}
    (engine := roomy.child(ENGINE)).suspend()
    with send_raw(roomy.url, large), send_raw(roomy.url, large), ThreadPoolExecutor(1) as thread:
        eventually(lambda: metrics(roomy.url)["vllm:num_requests_waiting"] == 128, 10)
        refused, small = post(roomy, large), thread.submit(post, roomy, {"prompt": "a"})
        engine.resume()
        assert (refused.status_code, small.result().status_code) == (503, 200)
        assert "MiB for prompts and answers" in refused.text


def test_uploads_that_only_declare_their_size_soon_shut_nobody_out(roomy):
    with ExitStack() as uploads:
        for _ in range(8):
            uploads.enter_context(upload(roomy, 8 * MIB, 1))
        eventually(lambda: post(roomy, {"prompt": " " * MIB, "truncate_prompt_tokens": 1}).status_code == 200, 10)
