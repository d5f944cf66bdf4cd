"""The load generator and its client, against servers whose behaviour is known."""

import threading
import time

import pytest

from support.scripted_server import scripted_server
from tune.engine import ConfigError
from tune.tuner.bench.load import UNFINISHED, Schedule, run_load
from tune.tuner.bench.metrics import latencies
from tune.tuner.bench.summary import Summary
from tune.tuner.bench.target import connect
from tune.tuner.recipe import files
from tune.tuner.workload.sample import Sample


def load(server, arrivals, drain_s=20, max_concurrency=None, count=None, **options):
    schedule = Schedule([Sample(32, 16)] * (count or len(arrivals)), arrivals, drain_s, max_concurrency=max_concurrency)
    return run_load(connect(server.url, files.load([]).recipe), schedule, **options)


def test_the_load_is_open_loop():
    """No request is answered until all have arrived."""
    everyone = threading.Barrier(150)
    with scripted_server(lambda request: (everyone.wait(20), request.complete())) as server:
        results = load(server, [i / 300 for i in range(150)])
    assert [result.error for result in results] == [None] * 150
    assert latencies(results[0], "ttft")[0] >= 149 / 300


def test_latency_counts_from_the_scheduled_arrival_even_if_the_client_stalls():
    with scripted_server() as server:
        results = load(server, [0, 0.5], on_result=lambda _: bool(time.sleep(1)))
    assert latencies(results[1], "e2e")[0] >= results[1].sent - results[1].due >= 0.5
    assert not Summary(results).valid and Summary(results).delivered_qps < 1.01 < Summary(results).offered_qps


@pytest.mark.parametrize("max_concurrency", [None, 1])
def test_a_stall_shows_in_every_request_that_was_due_meanwhile(max_concurrency):
    gate, resumed = threading.Lock(), []

    def script(request):
        with gate:
            if not resumed:
                time.sleep(1)
                resumed.append(time.perf_counter())
        request.complete()

    with scripted_server(script) as server:
        results = load(server, [i / 10 for i in range(10)], max_concurrency=max_concurrency)
    assert all(latencies(result, "ttft")[0] >= resumed[0] - result.due > 0 for result in results)
    assert [result.held for result in results[1:]] == [bool(max_concurrency)] * 9


def test_a_closed_loop_keeps_its_number_open_and_waits_as_long_as_answers_come():
    four, open_now = threading.Barrier(4), threading.BoundedSemaphore(4)

    def script(request):
        assert open_now.acquire(blocking=False)
        four.wait(20)
        time.sleep(0.3)
        open_now.release()
        request.complete()

    with scripted_server(script) as server:
        results = load(server, None, drain_s=2, max_concurrency=4, count=32)
    assert [result.error for result in results] == [None] * 32
    assert results[-1].due - results[0].due > 2


@pytest.mark.slow
def test_a_closed_loop_waits_for_slow_streams_and_counts_what_a_silent_server_kept_unsent():
    def slow(request):
        for _ in range(8):
            time.sleep(0.2)
            request.chunk()
        request.complete()

    for script, errors in [(slow, [None] * 2), (lambda request: request.rfile.read(), [UNFINISHED] * 2)]:
        with scripted_server(script) as server:
            assert [result.error for result in load(server, None, 1, max_concurrency=1, count=2)] == errors


def test_tokens_come_from_usage_and_not_from_chunks():
    with scripted_server(lambda request: (request.chunk(), request.complete())) as server:
        (result,) = load(server, [0])
    assert (len(result.chunks), result.input_tokens, result.output_tokens) == (2, 32, 16)


@pytest.mark.parametrize(
    ("script", "error"),
    [
        (lambda request: request.reply(503, "busy"), 'HTTP 503: "busy"'),
        (lambda request: request.chunk(), "the stream was cut short"),
        (lambda request: request.chunk("length"), "the stream reported no usage"),
        (lambda request: request.event({"error": "died"}), "error in the stream: died"),
        (lambda request: request.event({"choices": 5}), "malformed response"),
        (lambda request: request.rfile.read(), UNFINISHED),  # until the client hangs up
    ],
)
def test_failures_are_kept_with_their_cause(script, error):
    with scripted_server(script) as server:
        assert [result.error for result in load(server, [0], drain_s=1 if error == UNFINISHED else 20)] == [error]


@pytest.mark.parametrize(
    "url",
    [
        "me:hunter2@localhost:1",
        "http://me:hunter2/x@localhost:1",
        "http://me:1#hunter2@a",
        "http://hunter2:12/@a",
        "http://a?api-key=hunter2",
    ],
)
def test_a_faulty_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigError, match="expected a URL") as refusal:
        connect(url, files.load([]).recipe)
    assert "hunter2" not in str(refusal.value)
