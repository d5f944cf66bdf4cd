"""`tune bench serve` against servers whose behaviour is known, and against our own."""

import json
import socket
import threading
import time

import pytest

from support.commands import tune, up
from support.scripted_server import scripted_server
from tune.tuner.bench.load import UNFINISHED, run_load
from tune.tuner.bench.metrics import latencies
from tune.tuner.bench.target import connect
from tune.tuner.recipe import files


def load(server, arrivals, drain_s=20, **options):
    recipe = files.load([]).recipe
    return run_load(connect(server.url, recipe), recipe.workload, arrivals, drain_s, **options)


def test_the_load_is_open_loop():
    """No request is answered until all have arrived."""
    everyone = threading.Barrier(150)
    with scripted_server(lambda exchange: (everyone.wait(20), exchange.complete())) as server:
        results = load(server, [i / 300 for i in range(150)])
    assert [result.error for result in results] == [None] * 150
    assert latencies(results[0], "ttft")[0] >= 149 / 300


def test_latency_counts_from_the_scheduled_arrival_even_if_the_client_stalls():
    with scripted_server() as server:
        results = load(server, [0, 0.5], on_result=lambda _: bool(time.sleep(1)))
    assert latencies(results[1], "e2e")[0] >= results[1].sent - results[1].due >= 0.5


def test_tokens_come_from_usage_and_not_from_chunks():
    with scripted_server(lambda exchange: (exchange.chunk(), exchange.complete())) as server:
        (result,) = load(server, [0])
    assert (len(result.chunks), result.input_tokens, result.output_tokens) == (2, 32, 16)


@pytest.mark.parametrize(
    ("script", "error"),
    [
        (lambda exchange: exchange.reply(503, "busy"), 'HTTP 503: "busy"'),
        (lambda exchange: exchange.chunk(), "the stream was cut short"),
        (lambda exchange: exchange.chunk("length"), "the stream reported no usage"),
        (lambda exchange: exchange.event({"error": "died"}), "error in the stream: died"),
        (lambda exchange: exchange.event({"choices": 5}), "malformed response"),
        (lambda exchange: exchange.rfile.read(), UNFINISHED),  # until the client hangs up
    ],
)
def test_failures_are_kept_with_their_cause(script, error):
    with scripted_server(script) as server:
        assert [result.error for result in load(server, [0], drain_s=1 if error == UNFINISHED else 20)] == [error]


def test_json_is_all_of_stdout_without_the_warm_up_and_prompts_are_fresh():
    with scripted_server() as server:
        command = ["bench", "serve", "--base-url", f"{server.url}/v1", "--qps", 50, "--num-prompts", 10, "--json"]
        reports = [json.loads(tune(*command, "workload.input_len=7", "--burstiness", 2).stdout) for _ in range(2)]
    for report in reports:
        assert (report["completed"], report["total_input_tokens"], report["burstiness"]) == (10, 70, 2)
        assert 0 < report["median_ttft_ms"] <= report["p99_e2el_ms"]
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 22


def test_overload_leads_the_report():
    one_at_a_time = threading.Lock()

    def slow(exchange):
        with one_at_a_time:
            time.sleep(0.05)
        exchange.complete()

    with scripted_server(slow) as server:
        result = tune("bench", "serve", "--base-url", server.url, "--qps", 80, "--duration", "2s", "--drain", "1s")
    first = result.stdout.splitlines()[0]
    assert first.startswith("Overloaded:") and "offered" in first and "served" in first and "Try --qps" in first
    assert UNFINISHED in result.stdout


def test_the_report_judges_the_recipes_slos():
    with scripted_server(lambda exchange: (time.sleep(0.02), exchange.complete())) as server:
        slos = ["slo.p50_e2e=1ms", "slo.p90_ttft=1m"]
        report = tune("bench", "serve", *slos, "--base-url", server.url, "--qps", "inf", "--num-prompts", 3).stdout
    assert "p50_e2e ≤ 1 ms was missed" in report and "p90_ttft ≤ 60000 ms was met" in report


def test_a_server_that_cannot_be_used_is_reported_at_once():
    with scripted_server(models_status=401) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, code, message in [
            (server.url, 2, "TUNE_API_KEY"),
            (f"http://127.0.0.1:{closed.getsockname()[1]}", 1, "cannot reach"),
            ("nonsense", 2, "expected a URL"),
        ]:
            result = tune("bench", "serve", "--base-url", url)
            assert result.returncode == code and message in result.stderr


@pytest.mark.parametrize(
    "flags", ["--qps 0", "--qps nan", "--qps inf", "--qps 1e308", "--duration 5", "--burstiness 0"]
)
def test_bad_flags_exit_with_2(flags):
    result = tune("bench", "serve", *flags.split())
    assert result.returncode == 2 and result.stderr.startswith("error:")


def test_it_uses_the_running_deployment_only_for_its_settings(tiny):
    flags = ["--qps", "inf", "--num-prompts", 20, "--json"]
    with up(tiny, "cache.memory=16MiB", "workload.output_len=5") as server:
        running, other = (tune("bench", "serve", *flags, *extra) for extra in ([], ["scheduler.max_num_seqs=2"]))
    assert f"Server: {server.url}" in running.stderr
    assert "one started for this run" in other.stderr
    assert [json.loads(result.stdout)["total_output_tokens"] for result in (running, other)] == [100, 100]
