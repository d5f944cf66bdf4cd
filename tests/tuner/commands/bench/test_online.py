"""`tune bench serve` and `sweep`, against servers whose behaviour is known."""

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

from support.commands import TUNE, eventually, tune
from support.scripted_server import scripted_server
from support.tools import WEATHER
from tune.tuner.bench.load import UNFINISHED


def bench(server, *flags, command="serve", code=0):
    result = tune("bench", command, "--base-url", server.url, "--json", *flags)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def one_at_a_time(seconds):
    busy = threading.Lock()

    def script(request):
        with busy:
            time.sleep(seconds)
        request.complete()

    return script


def test_a_refused_key_ends_the_run_even_without_a_warm_up():
    with scripted_server(lambda request: request.reply(401, "no")) as server:
        result = tune("bench", "serve", "--base-url", server.url, "--num-warmups", 0)
    assert result.returncode == 2 and "TUNE_API_KEY" in result.stderr and len(server.bodies) < 100


def test_a_chats_opening_and_closing_chunks_are_no_tokens():
    def script(request):
        request.event({"choices": [{"delta": {"role": "assistant", "content": None}}]})
        request.event({"choices": [{"delta": {"content": ""}}]})
        time.sleep(0.2)
        for delta, reason in [({"reasoning_content": "a"}, None), ({"content": "b"}, None), ({}, "length")]:
            request.event({"choices": [{"delta": delta, "finish_reason": reason}]})
        request.event({"usage": {"prompt_tokens": 9, "completion_tokens": 2}})

    with scripted_server(script) as server:
        report = bench(server, "--endpoint", "/v1/chat/completions", "--num-prompts", 1, "--save-detailed")
    assert report["mean_ttft_ms"] >= 200 and (report["generated_texts"], len(report["itls"][0])) == (["ab"], 1)
    assert len(server.bodies[-1]["messages"][0]["content"].split()) == 32


def test_a_failure_misses_every_slo_and_is_no_goodput_while_a_slow_warm_up_counts_for_nothing():
    def script(request):
        number = len(request.server.bodies)
        if number == 2:
            time.sleep(1.5)
        return request.reply(500, "oops") if number == 5 else request.complete()

    with scripted_server(script) as server:
        flags = ["--num-warmups", 2, "--num-prompts", 10, "--max-concurrency", 1, "--slo", "p99_e2e=1m"]
        report = bench(server, *flags, code=3)
    assert (report["completed"], report["failures"], report["p99_e2el_ms"]) == (9, {'HTTP 500: "oops"': 1}, None)
    assert report["request_goodput"] == pytest.approx(9 / report["duration"]) and report["p90_e2el_ms"] < 1500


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
    def script(request):
        return request.complete() if len(request.server.bodies) <= 6 else request.rfile.read()

    with scripted_server(script) as server:
        command = [*TUNE, "bench", "serve", "--base-url", server.url, "--max-concurrency", "1", "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        eventually(lambda: len(server.bodies) == 7)
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate(timeout=20)[0])
    assert (process.returncode, report["completed"], report["failed"], report["interrupted"]) == (130, 5, 0, True)


def test_a_sweep_takes_the_given_rates_in_rising_order():
    with scripted_server() as server:
        points = bench(server, "--qps", "40,20", "--num-prompts", 5, command="sweep")["points"]
    assert [point["offered_request_rate"] for point in points] == pytest.approx([20, 40])


@pytest.mark.slow
def test_a_sweep_without_rates_climbs_to_saturation():
    with scripted_server(one_at_a_time(0.02)) as server:
        points = bench(server, "scheduler.max_num_seqs=16", "--duration", "1s", command="sweep")["points"]
    assert points[0]["offered_request_rate"] <= 5 and len(points) >= 3
    assert points[-1]["median_e2el_ms"] > points[0]["median_e2el_ms"]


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
    with scripted_server(lambda request: (time.sleep(0.02), request.complete())) as server:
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
    def script(request):
        assert request.headers["authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
        request.complete()

    with scripted_server(script) as server:
        url = server.url.replace("://", "://me:hunter2@")
        served = tune("bench", "serve", "--base-url", url, "--num-prompts", 2, "--report", "run.html")
    assert served.returncode == 0 and "hunter2" not in served.stdout + served.stderr + Path("run.html").read_text()
    for command in (["bench", "serve"], ["chat", "hi"], ["verify", "--slo", "p99_e2e=1s", "--qps", 1]):
        failed = tune(*command, "--base-url", url)
        assert "cannot reach" in failed.stderr and "hunter2" not in failed.stdout + failed.stderr
