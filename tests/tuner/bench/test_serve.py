"""`tune bench serve` against servers whose behaviour is known, and against our own."""

import base64
import itertools
import json
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support.commands import TUNE, eventually, tune, up
from support.scripted_server import scripted_server
from support.tools import WEATHER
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


def bench(server, *flags, command="serve", code=0):
    result = tune("bench", command, "--base-url", server.url, "--json", *flags)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def one_at_a_time(seconds):
    busy = threading.Lock()

    def script(exchange):
        with busy:
            time.sleep(seconds)
        exchange.complete()

    return script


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
    assert not Summary(results).valid and Summary(results).delivered_qps < 1.01 < Summary(results).offered_qps


@pytest.mark.parametrize("max_concurrency", [None, 1])
def test_a_stall_shows_in_every_request_that_was_due_meanwhile(max_concurrency):
    gate, resumed = threading.Lock(), []

    def script(exchange):
        with gate:
            if not resumed:
                time.sleep(1)
                resumed.append(time.perf_counter())
        exchange.complete()

    with scripted_server(script) as server:
        results = load(server, [i / 10 for i in range(10)], max_concurrency=max_concurrency)
    assert all(latencies(result, "ttft")[0] >= resumed[0] - result.due > 0 for result in results)
    assert [result.held for result in results[1:]] == [bool(max_concurrency)] * 9


def test_a_closed_loop_keeps_its_number_open_and_waits_as_long_as_answers_come():
    four, open_now = threading.Barrier(4), threading.BoundedSemaphore(4)

    def script(exchange):
        assert open_now.acquire(blocking=False)
        four.wait(20)
        time.sleep(0.3)
        open_now.release()
        exchange.complete()

    with scripted_server(script) as server:
        results = load(server, None, drain_s=2, max_concurrency=4, count=32)
    assert [result.error for result in results] == [None] * 32
    assert results[-1].due - results[0].due > 2


def test_a_closed_loop_waits_for_slow_streams_and_counts_what_a_silent_server_kept_unsent():
    def slow(exchange):
        for _ in range(8):
            time.sleep(0.2)
            exchange.chunk()
        exchange.complete()

    for script, errors in [(slow, [None] * 2), (lambda exchange: exchange.rfile.read(), [UNFINISHED] * 2)]:
        with scripted_server(script) as server:
            assert [result.error for result in load(server, None, 1, max_concurrency=1, count=2)] == errors


def test_a_refused_key_ends_the_run_even_without_a_warm_up():
    with scripted_server(lambda exchange: exchange.reply(401, "no")) as server:
        result = tune("bench", "serve", "--base-url", server.url, "--num-warmups", 0)
    assert result.returncode == 2 and "TUNE_API_KEY" in result.stderr and len(server.bodies) < 100


def test_a_chats_opening_and_closing_chunks_are_no_tokens():
    def script(exchange):
        exchange.event({"choices": [{"delta": {"role": "assistant", "content": None}}]})
        exchange.event({"choices": [{"delta": {"content": ""}}]})
        time.sleep(0.2)
        for delta, reason in [({"reasoning_content": "a"}, None), ({"content": "b"}, None), ({}, "length")]:
            exchange.event({"choices": [{"delta": delta, "finish_reason": reason}]})
        exchange.event({"usage": {"prompt_tokens": 9, "completion_tokens": 2}})

    with scripted_server(script) as server:
        report = bench(server, "--endpoint", "/v1/chat/completions", "--num-prompts", 1, "--save-detailed")
    assert report["mean_ttft_ms"] >= 200 and (report["generated_texts"], len(report["itls"][0])) == (["ab"], 1)
    assert len(server.bodies[-1]["messages"][0]["content"].split()) == 32


def test_a_failure_misses_every_slo_and_is_no_goodput_while_a_slow_warm_up_counts_for_nothing():
    def script(exchange):
        number = len(exchange.server.bodies)
        time.sleep(3 * (number == 2))
        return exchange.reply(500, "oops") if number == 5 else exchange.complete()

    with scripted_server(script) as server:
        flags = ["--num-warmups", 2, "--num-prompts", 10, "--max-concurrency", 1, "--slo", "p99_e2e=1m"]
        report = bench(server, *flags, code=3)
    assert (report["completed"], report["failures"], report["p99_e2el_ms"]) == (9, {'HTTP 500: "oops"': 1}, None)
    assert report["request_goodput"] == pytest.approx(9 / report["duration"]) and report["p90_e2el_ms"] < 3000


@pytest.mark.parametrize("card", [{}, {"owned_by": "vllm"}])
def test_a_files_prompts_never_repeat_within_a_run_or_between_runs(card):
    Path("p.jsonl").write_text('{"prompt": "one", "output_tokens": 3}\n{"prompt": "two"}')
    with scripted_server(card=card) as server:
        for _ in range(2):
            bench(server, "--dataset-path", "p.jsonl", "--tokenizer", "./none", "--qps", "inf", "--num-prompts", 4)
    assert len({(body["prompt"], body.get("cache_salt")) for body in server.bodies}) == 10
    assert {(body["prompt"][-3:], body["max_tokens"]) for body in server.bodies[1:5]} == {("one", 3), ("two", 16)}
    assert all((body["prompt"] in ("one", "two")) == bool(card) for body in server.bodies)


def test_a_trace_is_replayed_at_its_times_without_the_rows_that_do_not_fit():
    Path("t.csv").write_text(
        "Timestamp,Request tokens,Response tokens\n10,40,20\n12,4000,20\n14,60,10\n15,20,0\n99,2,2"
    )
    with scripted_server(card={"max_model_len": 100}) as server:
        flags = ["workload.length_scale=0.5", "--speed", 8, "--duration", "2s", "--save-detailed"]
        report = bench(server, "workload.dataset=t.csv", *flags)
    assert (report["input_lens"], report["output_lens"], report["rows_too_long"]) == ([20, 30], [10, 5], 1)
    assert report["start_times"] == pytest.approx([0, 0.5])


def test_a_script_written_for_vllm_runs():
    flags = """--backend vllm --model some/model --served-model-name scripted --tokenizer some/model
    --endpoint /v1/completions --dataset-name random --random-input-len 100 --random-output-len 10
    --random-range-ratio 0.5 --random-prefix-len 7 --ignore-eos --request-rate 100 --burstiness 0.5 --max-concurrency 8
    --num-prompts 40 --num-warmups 0 --seed 3 --goodput ttft:60000 tpot:50 --percentile-metrics ttft,e2el
    --metric-percentiles 25,99 --save-result --save-detailed --result-dir out/runs --result-filename r.json"""
    with scripted_server() as server:
        result = tune("bench", "serve", "--host", "127.0.0.1", "--port", server.server_port, *flags.split())
    assert "within ttft 60000 ms, tpot 50 ms" in result.stdout and "E2E" in result.stdout and "ITL" not in result.stdout
    report = json.loads(Path("out/runs/r.json").read_text())
    for stat, metric in itertools.product(["mean", "median", "std", "p99", "p25"], ["ttft", "e2el"]):
        assert report[f"{stat}_{metric}_ms"] > 0
    assert 57 <= min(report["input_lens"]) < 90 and 125 < max(report["input_lens"]) <= 157
    assert [len({tuple(body["prompt"][:n]) for body in server.bodies}) for n in (7, 12)] == [1, 40]


def test_ctrl_c_reports_what_had_finished():
    def script(exchange):
        return exchange.complete() if len(exchange.server.bodies) <= 6 else exchange.rfile.read()

    with scripted_server(script) as server:
        command = [*TUNE, "bench", "serve", "--base-url", server.url, "--max-concurrency", "1", "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        eventually(lambda: len(server.bodies) == 7)
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate(timeout=20)[0])
    assert (process.returncode, report["completed"], report["failed"], report["interrupted"]) == (130, 5, 0, True)


def test_a_sweep_takes_rates_or_climbs_to_saturation():
    with scripted_server(one_at_a_time(0.02)) as server:
        given = bench(server, "--qps", "20,10", "--num-prompts", 5, command="sweep")["points"]
        found = bench(server, "--duration", "1s", command="sweep")["points"]
    assert [point["offered_request_rate"] for point in given] == pytest.approx([10, 20])
    assert found[0]["offered_request_rate"] <= 5 and len(found) >= 3
    assert found[-1]["median_e2el_ms"] > found[0]["median_e2el_ms"]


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
    with scripted_server(one_at_a_time(0.05)) as server:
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
    "flags",
    [
        "--qps 0",
        "--qps nan",
        "--qps inf",
        "--qps 1e308",
        "--duration 5",
        "--burstiness 0",
        "--speed 2",
        "--goodput ttft",
        "--metric-percentiles 101",
        "--dataset-name sharegpt",
        "--report /dev/null/a.html",
    ],
)
def test_bad_flags_exit_with_2(flags):
    result = tune("bench", "serve", *flags.split())
    assert result.returncode == 2 and "error:" in result.stderr and "Server:" not in result.stderr


def test_a_wrong_model_name_is_reported_with_the_right_one():
    with scripted_server() as server:
        result = tune("bench", "serve", "--base-url", server.url, "--model", "other")
    assert result.returncode == 2 and "does not serve other; it serves scripted" in result.stderr and not server.bodies


def test_it_uses_the_running_deployment_only_for_its_settings(tiny):
    flags = ["--qps", "inf", "--num-prompts", 20, "--json"]
    with up(tiny, "cache.memory=16MiB", "workload.output_len=5") as server:
        running, other = (tune("bench", "serve", *flags, *extra) for extra in ([], ["scheduler.max_num_seqs=2"]))
    assert f"Server: {server.url}" in running.stderr
    assert "one started for this run" in other.stderr
    assert [json.loads(result.stdout)["total_output_tokens"] for result in (running, other)] == [100, 100]


def test_logged_requests_are_sent_as_logged_to_the_adapter_that_they_name():
    asked = {
        "messages": [{"role": "user", "content": "Rain?"}],
        "tools": [WEATHER],
        "max_tokens": 3,
        "temperature": 0.5,
    }
    Path("log.jsonl").write_text("".join(json.dumps(asked | {"model": name}) + "\n" for name in ("sql-lora", "gpt-4o")))
    with scripted_server(card={"owned_by": "tune"}) as server:
        server.other_cards = [{"id": "sql-lora", "parent": "scripted"}]
        bench(server, "workload.dataset=log.jsonl", "--num-prompts", 2, "--served-model-name", "scripted")
    assert sorted(body["model"] for body in server.bodies[-2:]) == ["scripted", "sql-lora"]
    assert all(body.items() >= asked.items() for body in server.bodies)


def test_a_password_in_the_url_is_sent_and_never_shown():
    def script(exchange):
        assert exchange.headers["authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
        exchange.complete()

    with scripted_server(script) as server:
        url = server.url.replace("://", "://me:hunter2@")
        served = tune("bench", "serve", "--base-url", url, "--num-prompts", 2, "--report", "run.html")
    assert served.returncode == 0 and "hunter2" not in served.stdout + served.stderr + Path("run.html").read_text()
    for command in (["bench", "serve"], ["chat", "hi"], ["verify", "--slo", "p99_e2e=1s", "--qps", 1]):
        failed = tune(*command, "--base-url", url)
        assert "cannot reach" in failed.stderr and "hunter2" not in failed.stdout + failed.stderr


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
