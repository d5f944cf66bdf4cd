"""Too many clients, and clients that leave or stall."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from support.clients import long_request, send_raw
from support.commands import API_SERVER, ENDLESS, ENGINE, eventually, metrics, up


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A server that runs two requests and queues two."""
    limits = ["scheduler.max_num_seqs=2", "scheduler.max_queue=2", "server.client_timeout=2s"]
    with up(*ENDLESS, *limits, env={"TUNE_HOME": str(tmp_path_factory.mktemp("home"))}) as server:
        yield server


def load_of(server):
    found = metrics(server.url)
    return found["vllm:num_requests_running"], found["vllm:num_requests_waiting"], found["vllm:kv_cache_usage_perc"] > 0


def ask(server, tokens=5):
    return httpx.post(f"{server.url}/v1/completions", json=long_request(tokens), timeout=60)


def test_a_disconnect_frees_the_blocks_streaming_or_not_queued_or_running(small):
    connections = []
    for streamed in (True, False, True, False):
        connections.append(send_raw(small.url, long_request(190_000, stream=streamed)))
        eventually(lambda: sum(load_of(small)[:2]) == len(connections))
    eventually(lambda: load_of(small) == (2, 2, True))
    for left in (3, 2, 1, 0):
        connections.pop().close()
        eventually(lambda left=left: load_of(small) == (min(left, 2), max(left - 2, 0), left > 0))


def test_beyond_the_queue_requests_are_refused_without_waiting_and_the_admitted_finish(small):
    (engine := small.child(ENGINE)).suspend()
    with ThreadPoolExecutor(20) as pool:
        asked = [pool.submit(ask, small) for _ in range(20)]
        eventually(lambda: sum(each.done() for each in asked) == 16, 10)
        engine.resume()
    responses = [each.result() for each in asked]
    assert sorted(each.status_code for each in responses) == [200] * 4 + [503] * 16
    assert {each.headers.get("retry-after") for each in responses if each.is_error} == {"1"}


def test_a_client_that_stops_reading_holds_up_nobody_and_is_cut_off(small):
    process = small.child(API_SERVER)
    before_bytes = process.memory_info().rss
    generated_before = metrics(small.url)["vllm:generation_tokens_total"]
    body = long_request(60_000, stream=True, logprobs=64)  # large chunks fill the socket's buffers soon
    with send_raw(small.url, body, receive_buffer=1024):
        eventually(lambda: load_of(small) == (1, 0, True))
        assert ask(small).status_code == 200
        eventually(lambda: load_of(small) == (0, 0, False), 120)
    assert process.memory_info().rss < before_bytes + (100 << 20)
    assert metrics(small.url)["vllm:generation_tokens_total"] - generated_before < body["max_tokens"]


def test_clients_that_never_finish_their_requests_are_cut_off(small):
    address = ("127.0.0.1", httpx.URL(small.url).port)
    with ExitStack() as stack:
        connections = {}
        for sent in (b"", b"POST /v1/comp", b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"):
            connections[sent] = stack.enter_context(socket.create_connection(address, timeout=30))
            connections[sent].sendall(sent)
        for sent, connection in connections.items():
            assert connection.recv(1) == b"", sent


def test_answers_count_against_the_queue_and_one_request_still_gets_its_share(small):
    eventually(lambda: load_of(small) == (0, 0, False))
    with send_raw(small.url, long_request(1000, n=128) | {"prompt": [[1, 2]] * 16}):
        eventually(lambda: load_of(small) == (2, 2046, True))
        several = httpx.post(f"{small.url}/v1/completions", json=long_request(5, n=2))
        assert (several.status_code, several.headers["retry-after"]) == (503, "1")
        assert ask(small, tokens=1).status_code == 200
        assert sum(load_of(small)[:2]) > 2040
    eventually(lambda: load_of(small) == (0, 0, False))
    assert httpx.post(f"{small.url}/v1/completions", json=long_request(5, n=2)).status_code == 200
