"""The API key, the limits, the metrics, the log and the recovery from a lost engine cover the retrieval routes too."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from support.classifiers import save_classifier
from support.commands import API_SERVER, ENGINE, eventually, metrics, suspended, up
from support.families import save_family
from support.marks import slow

MIB = 1 << 20
HEADERS = {"Authorization": "Bearer sesame"}
SECRET = "31415926"  # each digit is a token
RERANK = {"query": "12", "documents": [SECRET, "3"]}
SCORE = {"queries": "12", "documents": [SECRET, "3"]}
TEXTS = {"input": [SECRET, "3"]}
# By model and path: a body of two prompts, and their tokens with the special ones.
REQUESTS = {
    "reranker": {
        **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/invocations"), (RERANK, 19)),
        **dict.fromkeys(("/v1/score", "/score"), (SCORE, 19)),
        **dict.fromkeys(("/classify", "/pooling"), (TEXTS, 13)),
    },
    "embedder": {"/v1/embeddings": (TEXTS, 11), "/pooling": (TEXTS | {"task": "token_embed"}, 11)},
}
EACH_MODEL = pytest.mark.parametrize("model", ["reranker", slow("embedder")])
MOST_DOCUMENTS = {"query": "1", "documents": [f"{index:04}" * 30 for index in range(2048)]}


@contextmanager
def serving(folder):
    settings = ["cache.memory=16MiB", "logs.format=json", "device.threads=1", "scheduler.max_queue=100"]
    with up(folder / "model", *settings, env={"TUNE_API_KEY": "sesame", "TUNE_HOME": str(folder / "home")}) as server:
        first = server.child(API_SERVER)
        yield server
        assert server.child(API_SERVER) == first


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    save_classifier((folder := tmp_path_factory.mktemp("reranker")) / "model", "bert")
    with serving(folder) as server:
        yield server


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    save_family((folder := tmp_path_factory.mktemp("embedder")) / "model", "xlm-roberta")
    with serving(folder) as server:
        yield server


def post(server, path, body, headers=HEADERS):
    return httpx.post(server.url + path, json=body, headers=headers, timeout=120, verify=False)


def results_of(response):
    answer = response.raise_for_status().json()
    return answer.get("results") or answer["data"]


def figures(server):
    return metrics(server.url, headers=HEADERS)


def num_open(server):
    found = figures(server)
    return found["vllm:num_requests_running"] + found["vllm:num_requests_waiting"]


def logged(server, request_id):
    eventually(lambda: f'"{request_id}"' in server.output)
    return json.loads(next(line for line in server.output.splitlines() if f'"{request_id}"' in line))


@EACH_MODEL
def test_every_route_needs_the_key(request, model):
    server = request.getfixturevalue(model)
    for path, (body, _) in REQUESTS[model].items():
        keys = ({}, {"Authorization": "Bearer guess"}, HEADERS)
        assert [post(server, path, body, each).status_code for each in keys] == [401, 401, 200], path


@EACH_MODEL
def test_every_route_is_counted_and_logged_without_its_texts(request, model):
    server = request.getfixturevalue(model)
    for index, (path, (body, num_tokens)) in enumerate(REQUESTS[model].items()):
        before = figures(server)
        answer = post(server, path, body, HEADERS | {"X-Request-Id": f"counted-{index}"}).json()
        entry = logged(server, f"counted-{index}")
        assert (entry["path"], entry["status"], entry["prompt_tokens"]) == (path, 200, num_tokens)
        assert answer["usage"]["prompt_tokens"] == num_tokens
        expected = {
            "vllm:prompt_tokens_total": num_tokens,
            "vllm:generation_tokens_total": 0,
            "vllm:request_success_total": 2,
            "vllm:e2e_request_latency_seconds_count": 1,
            "tune_responses_total": 1,
        }
        after = figures(server)
        assert {name: after[name] - before.get(name, 0) for name in expected} == expected, path
    assert f'"{SECRET}' not in server.output


def test_documents_count_against_the_queue_and_their_work_stops_when_the_client_leaves(reranker):
    text = json.dumps(MOST_DOCUMENTS)
    head = "POST /v1/rerank HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\nX-Request-Id: leaves\r\n"
    tokens_before = figures(reranker)["vllm:prompt_tokens_total"]
    with ThreadPoolExecutor(1) as thread, suspended(reranker.child(ENGINE)):
        with socket.create_connection(("127.0.0.1", httpx.URL(reranker.url).port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
            eventually(lambda: num_open(reranker) == 2048)
            refused = post(reranker, "/v1/rerank", {"query": "1", "documents": ["2"] * 100})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            small = thread.submit(post, reranker, "/v1/rerank", RERANK)
            eventually(lambda: num_open(reranker) == 2050)
        assert logged(reranker, "leaves")["status"] == 499
    assert small.result().status_code == 200
    assert num_open(reranker) == 0 and figures(reranker)["vllm:prompt_tokens_total"] - tokens_before == 19


@pytest.mark.slow
def test_a_small_request_does_not_wait_for_the_documents_of_a_large_one(reranker):
    with ThreadPoolExecutor(1) as thread:
        large = thread.submit(post, reranker, "/v1/rerank", MOST_DOCUMENTS)
        eventually(lambda: num_open(reranker) > 1000)
        assert post(reranker, "/v1/rerank", RERANK).status_code == 200
        assert num_open(reranker) > 500
        assert len(results_of(large.result())) == 2048


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "num_tokens"),
    [
        ({"query": "1 " * 2_000_000, "documents": ["2 " * 2_000_000], "truncate_prompt_tokens": 16}, 16),
        ({"query": "1 " * 4_000_000, "documents": ["2"] * 2048, "max_tokens_per_query": 2}, 2048 * 6),
        ({"query": "1", "documents": ["2 " * 2000] * 2000, "max_tokens_per_doc": 2}, 2000 * 6),
    ],
    ids=["both", "query", "documents"],
)
def test_huge_texts_that_are_cut_take_little_memory(reranker, body, num_tokens):
    assert post(reranker, "/v1/rerank", body).json()["usage"]["prompt_tokens"] == num_tokens
    with open(f"/proc/{reranker.child(API_SERVER).pid}/status") as status:
        peak_bytes = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    assert peak_bytes < 600 * MIB


@EACH_MODEL
def test_requests_that_lose_their_engine_get_the_same_answers_from_the_next(request, model):
    server = request.getfixturevalue(model)
    bodies = {path: body for path, (body, _) in REQUESTS[model].items()}
    expected = [results_of(post(server, *each)) for each in bodies.items()]
    engine = server.child(ENGINE)
    engine.suspend()
    with ThreadPoolExecutor(len(bodies)) as threads:
        asked = [threads.submit(post, server, *each) for each in bodies.items()]
        eventually(lambda: num_open(server) == 2 * len(bodies))
        engine.kill()
        assert [results_of(each.result()) for each in asked] == expected


@pytest.mark.slow
def test_documents_that_were_scored_before_the_loss_are_not_scored_again(reranker):
    body = MOST_DOCUMENTS | {"documents": MOST_DOCUMENTS["documents"][:1000]}
    expected = results_of(post(reranker, "/v1/rerank", body))
    engine = reranker.child(ENGINE)
    tokens_before = figures(reranker)["vllm:prompt_tokens_total"]
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(post, reranker, "/v1/rerank", body)
        eventually(lambda: figures(reranker)["vllm:prompt_tokens_total"] > tokens_before)
        engine.suspend()
        assert 0 < num_open(reranker) < 1000
        engine.kill()
        assert results_of(asked.result()) == expected
    assert figures(reranker)["vllm:prompt_tokens_total"] - tokens_before == 1000 * 124
